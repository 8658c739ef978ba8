pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET GLOBAL jansson)
pkg_check_modules(SMARTCOLS REQUIRED IMPORTED_TARGET GLOBAL smartcols)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.c)

# All but main(), for unit tests and fuzzers too.
add_library(gpupool-ctl-internal STATIC ${sources})
target_link_libraries(gpupool-ctl-internal PUBLIC gpupool-client-internal PkgConfig::JANSSON PkgConfig::SMARTCOLS)

# It finds its private files from its own place, so an installation may be moved. See own_files.c.
set(folder ${CMAKE_INSTALL_FULL_LIBDIR}/gpupool)
if(NOT IS_ABSOLUTE ${CMAKE_INSTALL_LIBDIR})
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR})
endif()
set_source_files_properties(own_files.c PROPERTIES COMPILE_DEFINITIONS INSTALLED_FOLDER="${folder}")
if(GPUPOOL_HAVE_CUDA)
    set_source_files_properties(run/preload.c PROPERTIES COMPILE_DEFINITIONS HAVE_CUDA)
endif()

add_executable(gpupoolctl main.c)
target_link_libraries(gpupoolctl PRIVATE gpupool-ctl-internal)
foreach(private gpupool-preload gpupool-launcher)
    if(TARGET ${private})
        add_dependencies(gpupoolctl ${private})
    endif()
endforeach()
install(TARGETS gpupoolctl)
