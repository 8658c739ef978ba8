cmake_minimum_required(VERSION 3.22)
include(cmake/Version.cmake)
project(gpupool VERSION ${release} DESCRIPTION "GPU memory pooled and shared between processes" LANGUAGES C)

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)

# For the files that only gpupoolctl looks for.
set(GPUPOOL_PRIVATE_DIR ${CMAKE_INSTALL_LIBDIR}/gpupool)
if(SKBUILD)
    set(GPUPOOL_PRIVATE_DIR lib)
endif()

# Each part builds its own folder. The order is the direction of the includes.
set(parts common proto daemon client/lib client/preload client/launcher client/ctl client/python)
if(NOT SKBUILD)
    list(APPEND parts client/exporter packaging)
    include(cmake/Testing.cmake)
    if(BUILD_TESTING)
        enable_testing()
        # The tests of jobs preload this one into their own programs.
        set(tested_preload gpupool-preload)
        if(GPUPOOL_SANITIZE)
            set(tested_preload gpupool-preload-sanitized)
        endif()
        list(APPEND parts tests/fakecuda tests examples tests/bench tests/preload tests/jobs tests/pooled tests/gpu
            tests/contract tests/faults tests/chaos tests/compat tests/fuzz)
    endif()
endif()
foreach(part IN LISTS parts)
    add_subdirectory(${part})
endforeach()
