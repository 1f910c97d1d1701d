cmake_minimum_required(VERSION 3.18)
project(ggufsmith LANGUAGES NONE)

string(CONCAT ON_WINDOWS
  "  Windows:         add \"C++ Clang tools for Windows\" in the Visual Studio Installer, and run\n"
  "                     pip install . -C cmake.args=-TClangCL\n"
  "                   or put MinGW-w64's g++ on the PATH, and run\n"
  "                     pip install . -C cmake.args=-GNinja")

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    "ggufsmith needs a C++17 compiler and found none. Install one, then try again:\n"
    "  Debian, Ubuntu:  sudo apt install g++ python3-dev\n"
    "  Fedora:          sudo dnf install gcc-c++ python3-devel\n"
    "  macOS:           xcode-select --install\n"
    "${ON_WINDOWS}")
endif()
enable_language(CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR "MSVC lacks the vector extensions that ggufsmith uses. Build with clang-cl or MinGW:\n" "${ON_WINDOWS}")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

option(GGUFSMITH_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
set(OPTIMIZE -O3)
if(GGUFSMITH_SANITIZE)
  set(OPTIMIZE -O1)
  add_compile_options(${OPTIMIZE} -g1 -fsanitize=address,undefined)
  add_link_options(-fsanitize=address,undefined)
endif()

set(CPU src/ggufsmith/kernels/cpu)
nanobind_add_module(_core NOMINSIZE ${CPU}/bindings.cpp ${CPU}/pool.cpp ${CPU}/processor.cpp)
target_link_libraries(_core PRIVATE Threads::Threads)
if(MINGW)  # Python does not look for the compiler's DLLs on the PATH
  target_link_options(_core PRIVATE -static)
endif()

# The kernels are built once for each instruction set, and one build is chosen at run time.
function(add_instruction_set name)
  string(TOUPPER ${name} upper)
  add_library(${name} OBJECT ${CPU}/backend.cpp)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE GS_ISA=${name} GS_${upper})
  set(options ${OPTIMIZE} -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${ARGN})
  if(MSVC)  # which is clang-cl by now
    list(TRANSFORM options PREPEND /clang:)
  elseif(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # it spills vectors to a stack that it has not aligned (bug 54412)
    list(APPEND options -Wa,-muse-unaligned-vector-move)
  endif()
  target_compile_options(${name} PRIVATE ${options})
  target_link_libraries(_core PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _core LIBRARY DESTINATION ggufsmith/kernels)
