# setup.py runs this, and passes what it knows of Python and TensorFlow.
cmake_minimum_required(VERSION 3.24)
project(gradsmith LANGUAGES CXX)

option(GRADSMITH_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(GRADSMITH_EMULATOR "Build the CUDA emulator, for the tests" OFF)
option(GRADSMITH_CHECK "Build only the native check" OFF)
option(GRADSMITH_SANITIZE "Build under ASan and UBSan" OFF)
option(GRADSMITH_KIT "Build only what replays the kit on a GPU" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
include_directories(ops_cc ops_cuda)

# Formulas say where they fuse a product and a sum: exact sums and products depend on that.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-O2;-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-O2;--fmad=false;-Xptxas=--warn-on-spills>")
if(GRADSMITH_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# Gold links against TensorFlow several times faster than the default linker.
include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=gold HAVE_GOLD)
if(HAVE_GOLD)
  add_link_options(-fuse-ld=gold)
endif()

if(GRADSMITH_CUDA AND NOT GRADSMITH_CHECK)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(GRADSMITH_CUDA AND CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  set(cuda_version ${CMAKE_CUDA_COMPILER_VERSION})
  include(ops_cuda/architectures.cmake)
  cuda_architectures_for(${cuda_version} CMAKE_CUDA_ARCHITECTURES)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " cuda_architectures)
else()
  message(STATUS "Building without CUDA")
endif()

# The core: ops and engines, free of TensorFlow.
file(GLOB core_sources CONFIGURE_DEPENDS ops_cc/core/*.cc ops_cc/core/ops/*.cc ops_cc/cpu/*.cc)
file(GLOB driver_sources CONFIGURE_DEPENDS ops_cuda/*.cc)
file(GLOB cuda_sources CONFIGURE_DEPENDS ops_cuda/*.cu)
find_package(Threads REQUIRED)
add_library(gradsmith_core SHARED ${core_sources} ${driver_sources})
target_link_libraries(gradsmith_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(gradsmith_core PRIVATE LINKER:-Bsymbolic-functions)
target_compile_options(gradsmith_core PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
if(cuda_version)
  target_sources(gradsmith_core PRIVATE ${cuda_sources})
  set_source_files_properties(ops_cuda/gpu.cc PROPERTIES COMPILE_DEFINITIONS GS_WITH_CUDA)
  # Our CUDA runtime stays private: TensorFlow exports the symbols of its own.
  target_link_options(gradsmith_core PRIVATE LINKER:--exclude-libs,ALL)
endif()

# A folder of compiled kernels is run only by a build that agrees on all that they rely on.
file(GLOB_RECURSE contract CONFIGURE_DEPENDS ops_cc/loops/*.h ops_cc/math/*.h ops_cc/core/plan.h
  python_ops/gradsmith/_version.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${contract})
foreach(file ${contract})
  file(SHA256 ${file} hash)
  string(SHA256 contract_hash "${contract_hash}${hash}")
endforeach()
string(SUBSTRING ${contract_hash} 0 12 contract_hash)
set_source_files_properties(ops_cc/core/folder.cc PROPERTIES
  COMPILE_DEFINITIONS GS_BUILD="${CMAKE_SYSTEM_PROCESSOR}-${contract_hash}")

function(add_variant name)
  add_library(${name} OBJECT ops_cc/cpu/isa/variant.cc)
  target_compile_definitions(${name} PRIVATE GS_TARGET=${name})
  target_compile_options(${name} PRIVATE ${ARGN} -fvisibility=hidden -fno-trapping-math
    -ftree-vectorize
    "$<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic;-fschedule-insns;-fsched-pressure>")
  target_link_libraries(gradsmith_core PRIVATE ${name})
  # Users' kernels are compiled with the same flags.
  if(GRADSMITH_PACKAGE_DIR)
    list(JOIN ARGN " " flags)
    file(CONFIGURE OUTPUT ${GRADSMITH_PACKAGE_DIR}/include/${name}.flags CONTENT "${flags}\n")
  endif()
endfunction()

add_variant(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT GRADSMITH_CHECK AND NOT GRADSMITH_KIT)
  add_variant(avx2 -mavx2 -mfma)
  add_variant(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
  set_source_files_properties(ops_cc/cpu/backends.cc PROPERTIES COMPILE_DEFINITIONS GS_X86_VARIANTS)
endif()

if(GRADSMITH_KIT)
  add_library(gradsmith_kit SHARED gpu_kit/native.cc)
  target_link_libraries(gradsmith_kit PRIVATE gradsmith_core)
  return()
endif()

if(GRADSMITH_EMULATOR OR GRADSMITH_CHECK)
  # The same files as C++, with a mock in place of NVIDIA's libraries.
  list(FILTER driver_sources EXCLUDE REGEX "libraries.cc$")
  foreach(source ${cuda_sources} ${driver_sources})
    cmake_path(GET source STEM stem)
    file(CONFIGURE OUTPUT emulated/${stem}.cc CONTENT "#include \"${source}\"\n")
    list(APPEND emulated_sources ${CMAKE_BINARY_DIR}/emulated/${stem}.cc)
  endforeach()
  add_library(emulator OBJECT ${emulated_sources} ops_cuda/emulator/emulator.cc
    ops_cuda/emulator/libraries.cc ops_cuda/emulator/mock.cc)
  target_compile_definitions(emulator PRIVATE GS_WITH_CUDA)
  # Fortified longjmp checks and shadow stacks assume that there is one stack.
  target_compile_options(emulator PRIVATE -O1 -fvisibility=hidden -Wno-unknown-pragmas
    -fno-strict-aliasing -U_FORTIFY_SOURCE -fcf-protection=none)
  add_library(gradsmith_emulator SHARED ops_cuda/emulator/backend.cc gpu_kit/native.cc)
  target_compile_options(gradsmith_emulator PRIVATE -fvisibility=hidden)
  target_link_libraries(gradsmith_emulator PRIVATE emulator gradsmith_core)
  set_target_properties(gradsmith_emulator PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}
    INSTALL_RPATH "$ORIGIN;${GRADSMITH_PACKAGE_DIR}")
endif()

if(GRADSMITH_CHECK)
  add_executable(check_emulator tests/native/cases.cc tests/native/check.cc
    tests/native/programs.cc)
  target_link_libraries(check_emulator PRIVATE emulator gradsmith_core)
  set_target_properties(check_emulator PROPERTIES ENABLE_EXPORTS ON)
  file(GLOB kernels CONFIGURE_DEPENDS tests/native/kernels/*)
  foreach(source ${kernels})
    cmake_path(GET source FILENAME name)
    if(name MATCHES "cu$")
      set(prelude "#include \"emulator/emulator.h\"")
    else()
      set(prelude "#define GS_TARGET baseline")
    endif()
    file(CONFIGURE OUTPUT kernels/${name}.cc CONTENT "${prelude}\n#include \"${source}\"\n")
    add_library(${name} MODULE ${CMAKE_BINARY_DIR}/kernels/${name}.cc)
    target_compile_options(${name} PRIVATE -fvisibility=hidden -Wno-unused-parameter)
    set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .bin LIBRARY_OUTPUT_DIRECTORY kernels)
  endforeach()
  return()
endif()

# The adapter that tf.load_op_library loads.
file(GLOB adapter_sources CONFIGURE_DEPENDS ops_cc/xla/*.cc ops_cc/tf/*.cc)
add_library(gradsmith_ops MODULE ${adapter_sources})
target_compile_options(gradsmith_ops PRIVATE ${ADAPTER_COMPILE_FLAGS})
target_link_libraries(gradsmith_ops PRIVATE gradsmith_core ${ADAPTER_LINK_FLAGS})

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS ops_cc/bindings/module.cc)
target_link_libraries(_native PRIVATE gradsmith_core)
target_compile_definitions(_native PRIVATE
  GS_TENSORFLOW_VERSION="${TENSORFLOW_VERSION}"
  GS_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  GS_CUDA_VERSION="${cuda_version}"
  GS_CUDA_ARCHITECTURES="${cuda_architectures}")

# What is compiled on users' machines: their kernels, and the adapter for another TensorFlow.
file(GLOB_RECURSE shipped CONFIGURE_DEPENDS RELATIVE ${CMAKE_SOURCE_DIR}/ops_cc
  ops_cc/*.h ops_cc/tf/*.cc ops_cc/xla/*.cc)
foreach(file ${shipped})
  configure_file(ops_cc/${file} ${GRADSMITH_PACKAGE_DIR}/include/${file} COPYONLY)
endforeach()
configure_file(ops_cuda/gpu.h ${GRADSMITH_PACKAGE_DIR}/include COPYONLY)

set_target_properties(gradsmith_core gradsmith_ops _native PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${GRADSMITH_PACKAGE_DIR})
