# The cards to build for: those in CUDAARCHS, or else machine code for each family that this nvcc
# knows, and PTX for later ones. Machine code runs on any driver of nvcc's major version, whereas PTX
# needs a driver as new as nvcc, and is compiled at each machine's first call.
function(cuda_architectures_for nvcc_version result)
  if(nvcc_version VERSION_LESS 12)
    message(FATAL_ERROR "nvcc ${nvcc_version} is too old. Use 12.0 or later, or build without CUDA: "
      "CMAKE_ARGS=-DGRADSMITH_CUDA=OFF")
  endif()
  set(cards 75-real 80-real 90)
  if(nvcc_version VERSION_LESS 13)
    list(PREPEND cards 70-real)
  endif()
  if(nvcc_version VERSION_GREATER_EQUAL 12.8)
    list(APPEND cards 100-real 120-real)
  endif()
  if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
    string(REGEX REPLACE "[ ,]+" ";" cards "$ENV{CUDAARCHS}")
  endif()
  set(${result} ${cards} PARENT_SCOPE)
endfunction()
