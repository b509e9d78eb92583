// The bytes of its storage that a strided tensor covers.
#pragma once

namespace simcard {

class Extent {
 public:
  explicit Extent(int64_t nbytes) : start_(0), length_(nbytes) {}

  explicit Extent(const at::Tensor& tensor)
      : start_(tensor.storage_offset() * tensor.itemsize()), length_(tensor.itemsize()) {
    std::vector<Repeat> dimensions;
    for (int64_t d = 0; d < tensor.dim(); d++)
      if (tensor.size(d) > 1 && tensor.stride(d))
        dimensions.emplace_back(tensor.stride(d) * tensor.itemsize(), tensor.size(d));
    std::sort(dimensions.begin(), dimensions.end());
    for (auto [stride, count] : dimensions) {
      if (repeats_.empty() && stride == length_)
        length_ *= count;
      else
        repeats_.emplace_back(stride, count);
    }
  }

  bool operator==(const Extent&) const = default;

  bool overlaps(const Extent& other) const {
    if (end() <= other.start_ || other.end() <= start_) return false;
    std::vector<int64_t> mine = run_starts(), theirs = other.run_starts();
    for (size_t i = 0, j = 0; i < mine.size() && j < theirs.size();) {
      if (mine[i] + length_ <= theirs[j])
        i++;
      else if (theirs[j] + other.length_ <= mine[i])
        j++;
      else
        return true;
    }
    return false;
  }

  // These take the address of the storage.
  std::string read(const char* base) const {
    std::string bytes;
    for (int64_t start : run_starts()) bytes.append(base + start, length_);
    return bytes;
  }

  void write(char* base, const std::string& bytes) const {
    const char* next = bytes.data();
    for (int64_t start : run_starts()) {
      memcpy(base + start, next, length_);
      next += length_;
    }
  }

  // Fill it with a 16-bit value, whose bytes keep their places in the storage.
  void fill(char* base, uint16_t pattern) const {
    for (int64_t start : run_starts())
      for (int64_t at = start; at < start + length_; at++) base[at] = byte_of(pattern, at);
  }

  bool is_filled(const char* base, uint16_t pattern) const {
    for (int64_t start : run_starts())
      for (int64_t at = start; at < start + length_; at++)
        if (base[at] != byte_of(pattern, at)) return false;
    return true;
  }

 private:
  using Repeat = std::pair<int64_t, int64_t>;  // a stride in bytes, and a count

  static char byte_of(uint16_t pattern, int64_t at) { return char(pattern >> at % 2 * 8); }

  int64_t end() const {
    int64_t found = start_ + length_;
    for (auto [stride, count] : repeats_) found += stride * (count - 1);
    return found;
  }

  std::vector<int64_t> run_starts() const {
    std::vector<int64_t> starts{start_};
    for (auto [stride, count] : repeats_) {
      size_t first_row = starts.size();
      for (int64_t row = 1; row < count; row++)
        for (size_t i = 0; i < first_row; i++) starts.push_back(starts[i] + row * stride);
    }
    std::sort(starts.begin(), starts.end());
    return starts;
  }

  // It is one run of `length_` bytes, repeated along each dimension that has gaps.
  int64_t start_, length_;
  std::vector<Repeat> repeats_;
};

}  // namespace simcard
