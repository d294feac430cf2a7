// Reading sysfs and procfs, where any file may be missing or may refuse to be read.
#pragma once

#include <charconv>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ferry::net {

// Without white space at its end. Empty if it cannot be read.
std::string read_file(const std::filesystem::path& file);

// A folder's entries, with mlx5_2 before mlx5_10.
std::vector<std::string> names_in(const std::filesystem::path& folder);
bool naturally_before(const std::string& a, const std::string& b);

bool is_there(const std::filesystem::path& path);

// The pieces between separators, less the empty ones.
std::vector<std::string> split(std::string_view whole, std::string_view separators = " \t");

// The words of each line that has at least so many.
std::vector<std::vector<std::string>> read_table(const std::filesystem::path& file, size_t columns);

// The words after `label` on the line that starts with it.
std::vector<std::string> words_after(std::string_view lines, std::string_view label);

// The number that `digits` starts with.
template <class T = int64_t>
std::optional<T> leading_number(std::string_view digits, int base = 10) {
  T value{};
  const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  return result.ec == std::errc{} ? std::optional(value) : std::nullopt;
}

template <class T = int64_t>
std::optional<T> number_after(std::string_view lines, std::string_view label, int base = 10) {
  const std::vector<std::string> words = words_after(lines, label);
  return words.empty() ? std::nullopt : leading_number<T>(words[0], base);
}

}  // namespace ferry::net
