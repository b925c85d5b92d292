cmake_minimum_required(VERSION 3.18)
project(kvfork LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(FATAL_ERROR "The native kernels need GCC or Clang on Linux or macOS")
endif()

option(KVFORK_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(KVFORK_SANITIZE)
  add_compile_options(-O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# A module for each instruction set, so that the linker never mixes one's code into another.
function(add_kernels name)
  nanobind_add_module(${name} NOMINSIZE NB_DOMAIN kvfork_${name} csrc/module.cpp)
  target_compile_definitions(${name} PRIVATE KVFORK_NAME=${name})
  target_include_directories(${name} PRIVATE csrc)
  # Identical bits need each operation to round as it is written: see csrc/simd/vector.h.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION kvfork/_kernels)
endfunction()

nanobind_add_module(processor NB_DOMAIN kvfork_processor csrc/processor.cpp)
install(TARGETS processor LIBRARY DESTINATION kvfork/_kernels)

nanobind_add_module(drafter NOMINSIZE NB_DOMAIN kvfork_processor csrc/drafts/module.cpp)
target_include_directories(drafter PRIVATE csrc)
install(TARGETS drafter LIBRARY DESTINATION kvfork/_kernels)

add_kernels(plain)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
  add_kernels(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(dotprod -march=armv8.2-a+dotprod)
endif()
