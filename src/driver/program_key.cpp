#include "driver/program_key.h"

#include "driver/key_writer.h"

namespace tegula {
namespace {

/// Takes every member of everything, as this build defines it.
class CacheKey : public KeyWriter<CacheKey> {
 public:
  using KeyWriter::write;

  void write(const SourceLocation& where) {
    write_node(where.file.get(), [](std::string&) {});
    put(where.line);
  }
};

}  // namespace

std::string key_of(const Program& program) { return CacheKey().key_of(program); }

std::string key_of(const Target& target) { return CacheKey().key_of(target); }

}  // namespace tegula
