cmake_minimum_required(VERSION 3.18)
project(xdeepfm_kernels LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "The C++ kernels need GCC or Clang. Without them, CPUs get the slower portable backend.")
  return()
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)  # defines NDEBUG, which compiles the assertions out
endif()

if(APPLE)  # not a bundle, which only Apple's own linker makes
  add_library(cin SHARED library.cpp baseline.cpp)
else()
  add_library(cin MODULE library.cpp baseline.cpp)
endif()
set_target_properties(cin PROPERTIES PREFIX "lib" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
target_compile_features(cin PRIVATE cxx_std_17)
if(MSVC)  # clang-cl
  target_compile_options(cin PRIVATE /clang:-ffp-contract=fast)
else()
  target_compile_options(cin PRIVATE -ffp-contract=fast -Wall -Wextra)
endif()

# Only these files get vector flags; library.cpp checks the CPU's features before it returns their kernels.
function(add_instruction_set name)
  target_sources(cin PRIVATE ${name}.cpp)
  set_source_files_properties(${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
  string(TOUPPER ${name} upper_name)
  target_compile_definitions(cin PRIVATE WITH_${upper_name})
endfunction()

# Query the compiler for its target: CMAKE_SYSTEM_PROCESSOR is wrong in a cross build on macOS.
include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" IS_X86)
check_cxx_symbol_exists(__aarch64__ "" IS_ARM)
if(IS_X86)
  set(avx512_flags -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 ${avx512_flags})
  check_cxx_compiler_flag(-mavx512bf16 HAS_AVX512BF16)
  if(HAS_AVX512BF16)
    add_instruction_set(avx512bf16 ${avx512_flags} -mavx512bf16)
  endif()
elseif(IS_ARM AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  check_cxx_compiler_flag(-march=armv8.2-a+bf16 HAS_BFDOT)
  if(HAS_BFDOT)
    add_instruction_set(bfdot -march=armv8.2-a+bf16)
  endif()
endif()

install(TARGETS cin LIBRARY DESTINATION xdeepfm_kernels)
