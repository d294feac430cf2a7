// Helpers that read and split the files of sysfs and procfs, and never throw for a missing one.
#include "net/probe/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "core/system.h"

namespace ferry::net {

namespace fs = std::filesystem;

std::string read_file(const fs::path& file) {
  constexpr size_t kLongest = 16 << 20;  // In a copied tree, a name may lead to a file with no end.
  const Descriptor in(::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY));
  std::string content;
  std::array<char, 4096> block{};
  while (in.get() >= 0 && content.size() < kLongest) {
    const ssize_t got = ::read(in.get(), block.data(), block.size());
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) break;
    content.append(block.data(), got);
  }
  content.erase(content.find_last_not_of(" \t\n") + 1);
  return content;
}

bool naturally_before(const std::string& a, const std::string& b) {
  return ::strverscmp(a.c_str(), b.c_str()) < 0;
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code failed;
  for (fs::directory_iterator entry(folder, failed), end; !failed && entry != end;
       entry.increment(failed)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names, naturally_before);
  return names;
}

bool is_there(const fs::path& path) {
  std::error_code failed;
  return fs::exists(path, failed);
}

std::vector<std::string> split(std::string_view whole, std::string_view separators) {
  std::vector<std::string> pieces;
  for (size_t from = 0; from < whole.size();) {
    const size_t to = std::min(whole.find_first_of(separators, from), whole.size());
    if (to > from) pieces.emplace_back(whole.substr(from, to - from));
    from = to + 1;
  }
  return pieces;
}

std::vector<std::vector<std::string>> read_table(const fs::path& file, size_t columns) {
  std::vector<std::vector<std::string>> rows;
  for (const std::string& line : split(read_file(file), "\n")) {
    std::vector<std::string> row = split(line);
    if (row.size() >= columns) rows.push_back(std::move(row));
  }
  return rows;
}

std::vector<std::string> words_after(std::string_view lines, std::string_view label) {
  for (const std::string& line : split(lines, "\n")) {
    if (line.starts_with(label)) return split(line.substr(label.size()));
  }
  return {};
}

}  // namespace ferry::net
