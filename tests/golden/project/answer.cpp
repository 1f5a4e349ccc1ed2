#include <bzlib.h>

#include <string>

// Gives the library a dependency to bundle, and imports and exports of the C++11 ABI.
std::string get_answer(const std::string &prefix) {
  return prefix + BZ2_bzlibVersion() + char(ANSWER);
}
