// Runs one call in a process of its own, as an emulator needs. The input is 64-bit words: the
// description's length and the description; the number of tensors and each one's offset; the
// memory's length and the memory. The output is the memory, and the exit status the kernel's.
#include <cstdio>
#include <vector>

#include "kernel.cpp"

static std::vector<Index> read_words() {
  Index count = 0;
  if (std::fread(&count, sizeof count, 1, stdin) != 1) return {};
  std::vector<Index> words(count);
  words.resize(std::fread(words.data(), sizeof count, count, stdin));
  return words;
}

int main() {
  const std::vector<Index> description = read_words();
  std::vector<Index> values = read_words(), memory = read_words();
  for (Index& offset : values) offset += reinterpret_cast<Index>(memory.data());
  values.push_back(0);  // no program
  const Status status = attend(description.data(), values.data());
  std::fwrite(memory.data(), sizeof(Index), memory.size(), stdout);
  return int(status);
}
