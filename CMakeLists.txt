cmake_minimum_required(VERSION 3.20)
project(seqserve LANGUAGES CXX)
include(CheckCXXCompilerFlag)

option(SEQSERVE_EMULATE "Build the AVX-512 and VNNI sets on SIMDe, to test them on any CPU" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")

# A multiply and an add fuse only where the source says so. Otherwise two tile shapes could round
# differently, and a row's bits would depend on its batch.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
include_directories(kernels)

add_library(blocks OBJECT
  kernels/isa.cpp
  kernels/blocks/attention.cpp
  kernels/blocks/layers.cpp
  kernels/blocks/mixer.cpp
  kernels/blocks/positions.cpp
  kernels/blocks/projector.cpp
  kernels/blocks/rates.cpp
  kernels/blocks/scratch.cpp)

# The linker keeps the first copy of a shared inline function, so the sets come last, in rising order.
set(objects $<TARGET_OBJECTS:blocks>)
function(add_isa name layer)
  add_library(${name} OBJECT kernels/tiles/primitives.cpp)
  target_compile_definitions(${name} PRIVATE SEQSERVE_ISA=${name} SEQSERVE_LAYER="simd/${layer}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(blocks PRIVATE SEQSERVE_HAS_${name})
  set(objects ${objects} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

add_isa(portable portable)
if(SEQSERVE_EMULATE)
  set(emulated -DSEQSERVE_EMULATED -include${PROJECT_SOURCE_DIR}/tests/kernels/native/emulated.h)
  target_compile_definitions(blocks PRIVATE SEQSERVE_EMULATED)
  add_isa(avxvnni avx2 ${emulated} -DSEQSERVE_VNNI)
  add_isa(avx512 avx512 ${emulated})
  add_isa(avx512vnni avx512 ${emulated} -DSEQSERVE_VNNI)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mtune=skylake)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl ${avx2})
  add_isa(avx2 avx2 ${avx2})
  check_cxx_compiler_flag(-mavxvnni HAS_AVXVNNI)
  if(HAS_AVXVNNI)
    add_isa(avxvnni avx2 ${avx2} -mavxvnni -DSEQSERVE_VNNI)
  endif()
  add_isa(avx512 avx512 ${avx512})
  add_isa(avx512vnni avx512 ${avx512} -mavx512vnni -DSEQSERVE_VNNI)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon neon -march=armv8.2-a+dotprod)
endif()

file(GLOB operators CONFIGURE_DEPENDS kernels/ort/*.cpp kernels/framing/*.cpp)
file(GLOB forecast CONFIGURE_DEPENDS kernels/forecast/*.cpp kernels/classical/*.cpp
  kernels/anomalies/*.cpp kernels/calendar/*.cpp)
# Plain loops that the compiler vectorizes. Neither flag changes a result.
set_source_files_properties(${forecast} kernels/ort/series.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
add_library(seqserve_kernels MODULE ${operators} ${forecast} ${objects})
set_target_properties(seqserve_kernels PROPERTIES SUFFIX .so)
install(TARGETS seqserve_kernels LIBRARY DESTINATION seqserve)

# Built only on request, by .ci/kernels.
if(EXISTS ${PROJECT_SOURCE_DIR}/tests)
  add_executable(check_sets EXCLUDE_FROM_ALL tests/kernels/native/check_sets.cpp ${objects})
endif()
