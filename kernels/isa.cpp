#include "isa.h"

#include <cctype>
#include <cstdlib>
#include <stdexcept>

#if defined(SEQSERVE_HAS_avxvnni)
#include <cpuid.h>
#elif defined(SEQSERVE_HAS_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace seqserve {
namespace isa {
extern const Primitives portable, avx2, avxvnni, avx512, avx512vnni, neon;
}

namespace {

std::vector<const Primitives*> detect() {
  std::vector<const Primitives*> sets = {&isa::portable};
#if defined(SEQSERVE_EMULATED)
  sets.insert(sets.end(), {&isa::avxvnni, &isa::avx512, &isa::avx512vnni});
#elif defined(SEQSERVE_HAS_avx2)
  // These builtins also check that the operating system saves the wider registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(&isa::avx2);
#ifdef SEQSERVE_HAS_avxvnni
  unsigned a, b, c, d;
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI)) sets.push_back(&isa::avxvnni);
#endif
#ifdef SEQSERVE_HAS_avx512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&isa::avx512);
    if (__builtin_cpu_supports("avx512vnni")) sets.push_back(&isa::avx512vnni);
  }
#endif
#elif defined(SEQSERVE_HAS_neon) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&isa::neon);
#elif defined(SEQSERVE_HAS_neon) && defined(__APPLE__)
  sets.push_back(&isa::neon);
#endif
  return sets;
}

}  // namespace

const std::vector<const Primitives*>& supported_isas() {
  static const auto sets = detect();
  return sets;
}

const std::string& supported_isa_names() {
  static const std::string names = [] {
    std::string text;
    for (const Primitives* set : supported_isas()) (text += text.empty() ? "" : " ") += set->name;
    return text;
  }();
  return names;
}

const Primitives& active_isa() {
  const char* setting = std::getenv("SEQSERVE_ISA");
  std::string wanted;
  for (const unsigned char letter : std::string(setting ? setting : "")) {
    if (!std::isspace(letter)) wanted += char(std::tolower(letter));
  }
  if (wanted.empty()) return *supported_isas().back();
  for (const Primitives* set : supported_isas()) {
    if (wanted == set->name) return *set;
  }
  throw std::invalid_argument("SEQSERVE_ISA=" + wanted +
                              " is not supported on this CPU, which has " + supported_isa_names());
}

}  // namespace seqserve
