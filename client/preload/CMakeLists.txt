# The library that `gpupoolctl run` preloads. Its dlsym is written in assembly, for two kinds of processor.
if(NOT GPUPOOL_HAVE_CUDA OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
    return()
endif()
enable_language(ASM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c *.S)
list(FILTER sources EXCLUDE REGEX "/old_glibc\\.c$")

# A sanitizer's runtime calls dlsym while it starts, when instrumented code cannot run yet.
set_source_files_properties(loader.c table.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)

# A shared protobuf-c would enter the global scope of every process. It would then replace a plugin's own copy, and a
# program's own copy would replace it.
find_library(PROTOBUF_C_ARCHIVE libprotobuf-c.a HINTS ${PROTOBUF_C_LIBRARY_DIRS})
if(PROTOBUF_C_ARCHIVE)
    # A container gets this as /etc/ld.so.preload. Its programs would not start if the library needed protobuf-c.
    configure_file(ld.so.preload ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/ld.so.preload COPYONLY NO_SOURCE_PERMISSIONS)
    install(FILES ld.so.preload DESTINATION ${GPUPOOL_PRIVATE_DIR})
else()
    message(STATUS "gpupool: without libprotobuf-c.a, `gpupoolctl run` loads the shared protobuf-c into its programs, "
        "and containers cannot be limited")
endif()

function(gpupool_add_preload target client)
    add_library(${target} SHARED ${sources})
    if(PROTOBUF_C_ARCHIVE)
        target_link_libraries(${target} PRIVATE -Wl,--whole-archive ${PROTOBUF_C_ARCHIVE} -Wl,--no-whole-archive)
        target_link_options(${target} PRIVATE LINKER:--as-needed)
    endif()
    target_link_libraries(${target} PRIVATE ${client} cuda-header)
    target_link_options(${target} PRIVATE
        # The copy of the client library is private. A program may have another, of any version.
        LINKER:--exclude-libs,ALL
        # That copy finds the driver's own functions, and not the hooks.
        LINKER:--wrap=dlsym
        # The address of a hook is ours, even if an earlier library has a function of that name. Plain -Bsymbolic
        # would also put this library first in its own searches of RTLD_DEFAULT.
        LINKER:-Bsymbolic-functions
        LINKER:-z,nodelete)
endfunction()

include(old_glibc.cmake)

if(NOT GPUPOOL_SANITIZE)
    gpupool_add_preload(gpupool-preload gpupool-client-internal)
    gpupool_link_for_old_glibc(gpupool-preload)
    return()
endif()

# A sanitized library cannot be loaded into a plain program such as sh. So the one that `run` finds is built without
# sanitizers, from a second compilation of the client library, and tests give the sanitized twin to their own programs.
gpupool_add_preload(gpupool-preload-sanitized gpupool-client-internal)

add_library(gpupool-client-plain STATIC)
foreach(part gpupool-client-internal gpupool-proto gpupool-common)
    get_target_property(part_sources ${part} SOURCES)
    target_sources(gpupool-client-plain PRIVATE ${part_sources})
endforeach()
add_dependencies(gpupool-client-plain gpupool-proto)
target_compile_definitions(gpupool-client-plain PUBLIC $<TARGET_PROPERTY:gpupool-common,INTERFACE_COMPILE_DEFINITIONS>)
target_include_directories(gpupool-client-plain SYSTEM PUBLIC
    $<TARGET_PROPERTY:gpupool-proto,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(gpupool-client-plain PUBLIC PkgConfig::PROTOBUF_C Threads::Threads ${CMAKE_DL_LIBS} cuda-header)
target_compile_options(gpupool-client-plain PUBLIC -fno-sanitize=all)
target_link_options(gpupool-client-plain INTERFACE -fno-sanitize=all)
gpupool_add_preload(gpupool-preload gpupool-client-plain)
gpupool_link_for_old_glibc(gpupool-preload)
