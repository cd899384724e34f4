cmake_minimum_required(VERSION 3.20)
project(jaxir_kernels LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
# The kernels are written with the vector extensions of GCC and Clang.
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "No GCC or Clang found: jaxir will run on plain XLA, which is slower on a CPU")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A product and a sum fuse only where the source says so, which keeps rows independent of their batch.
add_compile_options(-O3 -ffp-contract=off -fno-math-errno -Wall -Wno-psabi)
find_package(Threads REQUIRED)

add_library(core OBJECT attention.cc attention_gradient.cc conv2d.cc dispatch.cc folds.cc grammar.cc linear.cc
                        portable.cc rows.cc threads.cc transposed.cc)
target_link_libraries(core PUBLIC Threads::Threads)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(core PRIVATE avx2.cc avx512bw.cc avx512.cc)
  set_source_files_properties(avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(avx512bw.cc PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw")
  set_source_files_properties(avx512.cc PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vnni")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(core PRIVATE neon.cc neon_dot.cc)
  set_source_files_properties(neon_dot.cc PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod")
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag("-march=armv8.2-a+dotprod+i8mm" HAS_I8MM)
  if(HAS_I8MM AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_sources(core PRIVATE neon_i8mm.cc)
    set_source_files_properties(neon_i8mm.cc PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod+i8mm")
    set_source_files_properties(dispatch.cc PROPERTIES COMPILE_DEFINITIONS HAS_I8MM)
  endif()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import jaxlib.version as v, os; print(os.path.dirname(v.__file__), v.__version__, sep=';', end='')"
  OUTPUT_VARIABLE jaxlib COMMAND_ERROR_IS_FATAL ANY)
list(GET jaxlib 0 jaxlib_folder)
list(GET jaxlib 1 jaxlib_version)

add_library(kernels MODULE ffi.cc)
target_link_libraries(kernels PRIVATE core Threads::Threads)
# The CUDA kernels are compiled at run time, for the device and the shapes. This only launches them.
add_library(launcher MODULE ../cuda/launcher.cc)
target_link_libraries(launcher PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
foreach(library kernels launcher)
  target_include_directories(${library} SYSTEM PRIVATE "${jaxlib_folder}/include")
  target_compile_definitions(${library} PRIVATE JAXLIB_VERSION="${jaxlib_version}")
endforeach()
install(TARGETS kernels launcher LIBRARY DESTINATION jaxir/ops/native)
