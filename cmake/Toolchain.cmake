# How every target is compiled, and where the CUDA header comes from.
option(GPUPOOL_CUDA "Support GPUs if cuda.h is found" ON)
option(GPUPOOL_WERROR "Treat warnings as errors" ON)
set(GPUPOOL_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# Assertions guard invariants whose breach would corrupt users' memory, so they stay in every build.
foreach(type RELEASE RELWITHDEBINFO MINSIZEREL)
    string(REPLACE "-DNDEBUG" "" CMAKE_C_FLAGS_${type} "${CMAKE_C_FLAGS_${type}}")
endforeach()

set(c_flags -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wundef -Wvla
    -Wno-missing-field-initializers)
if(GPUPOOL_WERROR)
    list(APPEND c_flags -Werror)
endif()
if(GPUPOOL_SANITIZE)
    list(APPEND c_flags -fsanitize=${GPUPOOL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1)
    add_link_options(-fsanitize=${GPUPOOL_SANITIZE})
endif()
# GCC's runtime for undefined behaviour is a library of its own, which slows the start and exit of every process. A trap
# needs none, and AddressSanitizer reports its place if ASAN_OPTIONS has handle_sigill=1.
if(GPUPOOL_SANITIZE STREQUAL "address,undefined" AND CMAKE_C_COMPILER_ID STREQUAL GNU)
    list(APPEND c_flags -fsanitize-undefined-trap-on-error)
    add_link_options(-fsanitize-undefined-trap-on-error)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")
add_compile_definitions(_GNU_SOURCE)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)

set(GPUPOOL_HAVE_CUDA OFF)
if(GPUPOOL_CUDA)
    find_path(GPUPOOL_CUDA_INCLUDE_DIR cuda.h
        HINTS ENV CUDA_HOME ENV CUDA_PATH ENV CONDA_PREFIX ${CUDAToolkit_ROOT} ${PROJECT_SOURCE_DIR}/build-deps/cuda
        PATHS /usr/local/cuda /opt/cuda
        PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include)
    if(GPUPOOL_CUDA_INCLUDE_DIR)
        file(STRINGS ${GPUPOOL_CUDA_INCLUDE_DIR}/cuda.h version REGEX "^#define CUDA_VERSION ")
        string(REGEX MATCH "[0-9]+" version "${version}")
        if(version GREATER_EQUAL 12000)
            set(GPUPOOL_HAVE_CUDA ON)
        endif()
    endif()
endif()
if(GPUPOOL_HAVE_CUDA)
    add_library(cuda-header INTERFACE)
    target_include_directories(cuda-header SYSTEM INTERFACE ${GPUPOOL_CUDA_INCLUDE_DIR})
    message(STATUS "gpupool: GPU support, with ${GPUPOOL_CUDA_INCLUDE_DIR}/cuda.h")
else()
    message(STATUS "gpupool: HOST-ONLY build. For GPUs, set GPUPOOL_CUDA_INCLUDE_DIR to a folder with cuda.h 12.0 or later")
endif()
