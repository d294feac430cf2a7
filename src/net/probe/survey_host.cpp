// This process, its interfaces and its view of /dev.
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>

#include "core/error.h"
#include "net/probe/files.h"
#include "net/probe/survey.h"

namespace ferry::net {
namespace {

namespace fs = std::filesystem;

std::optional<int64_t> number_at(const std::vector<std::string>& words, size_t index) {
  return index < words.size() ? leading_number(words[index]) : std::nullopt;
}

// The last mount hides those before it. The kernel always states the size in KiB.
std::optional<int64_t> shm_bytes(const fs::path& mounts) {
  std::optional<int64_t> bytes;
  for (const auto& row : read_table(mounts, 4)) {
    if (row[1] != "/dev/shm") continue;
    bytes.reset();
    for (const std::string& option : split(row[3], ",")) {
      if (const auto kib = number_after<uint32_t>(option, "size=")) bytes = int64_t{*kib} * 1024;
    }
  }
  return bytes;
}

std::vector<std::string> nccl_libraries(const fs::path& maps) {
  std::vector<std::string> files;
  for (const auto& row : read_table(maps, 6)) {
    const std::string& file = row[5];
    if (file.find("/libnccl.so") != std::string::npos && std::ranges::count(files, file) == 0) {
      files.push_back(file);
    }
  }
  return files;
}

}  // namespace

DeviceNode survey_node(const fs::path& root, const std::string& path) {
  DeviceNode node{.path = path};
  struct stat status{};
  if (path.empty() || ::stat((root / path.substr(1)).c_str(), &status) != 0) return node;
  node.mode = "-rwxrwxrwx";
  for (int bit = 0; bit < 9; ++bit) {
    if ((status.st_mode >> bit & 1) == 0) node.mode[9 - bit] = '-';
  }
  if (S_ISDIR(status.st_mode)) node.mode[0] = 'd';
  if (S_ISCHR(status.st_mode)) {
    node.mode[0] = 'c';
    node.number = text(major(status.st_rdev), ":", minor(status.st_rdev));
  }
  node.owner = text(status.st_uid, ":", status.st_gid);
  return node;
}

Process survey_process(const fs::path& root) {
  const fs::path self = root / "proc/self";
  const std::string status = read_file(self / "status");
  const std::vector<std::string> cpus = words_after(status, "Cpus_allowed_list:");
  const std::vector<std::string> files = words_after(read_file(self / "limits"), "Max open files");
  const std::vector<std::string> system = split(read_file(root / "proc/sys/fs/file-nr"));
  std::error_code missing;
  return {.host = read_file(root / "proc/sys/kernel/hostname"),
          .boot_id = read_file(root / "proc/sys/kernel/random/boot_id"),
          .network_namespace = fs::read_symlink(self / "ns/net", missing),
          .user = number_at(words_after(status, "Uid:"), 1),
          .cpus = cpus.empty() ? "" : cpus[0],
          .open_files = number_at(files, 0),
          .most_open_files = number_at(files, 1),
          .system_files = number_at(system, 0),
          .most_system_files = number_at(system, 2),
          .shm_bytes = shm_bytes(self / "mounts"),
          .nccl_libraries = nccl_libraries(self / "maps")};
}

InterfaceDetails survey_interface(const fs::path& root, const std::string& name) {
  const fs::path folder = root / "sys/class/net" / name;
  // A virtual interface gives -1.
  return {.mtu = leading_number(read_file(folder / "mtu")),
          .megabits = leading_number<uint32_t>(read_file(folder / "speed"))};
}

}  // namespace ferry::net
