file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)

# With every symbol reachable: for gpupoolctl and unit tests.
add_library(gpupool-client-internal STATIC ${sources})
target_link_libraries(gpupool-client-internal PUBLIC gpupool-proto)
set(archives $<TARGET_FILE:gpupool-client-internal> $<TARGET_FILE:gpupool-proto> $<TARGET_FILE:gpupool-common>)

# One object in which only gpupool_* is global, so that the static library cannot clash with a program's own names.
add_custom_command(OUTPUT gpupool-client.o
    COMMAND ${CMAKE_LINKER} -r -o gpupool-client.o --whole-archive ${archives}
    COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=gpupool_* gpupool-client.o
    DEPENDS gpupool-client-internal gpupool-proto gpupool-common
    VERBATIM)
add_custom_target(gpupool-client-object DEPENDS gpupool-client.o)

add_library(gpupool-client SHARED gpupool-client.o)
add_library(gpupool-client-static STATIC gpupool-client.o)
foreach(target gpupool-client gpupool-client-static)
    add_dependencies(${target} gpupool-client-object)
    set_target_properties(${target} PROPERTIES OUTPUT_NAME gpupool-client LINKER_LANGUAGE C)
    target_include_directories(${target} INTERFACE
        $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
    target_link_libraries(${target} PRIVATE ${PROTOBUF_C_LDFLAGS} pthread ${CMAKE_DL_LIBS})
endforeach()

set(version_script ${CMAKE_CURRENT_SOURCE_DIR}/gpupool.map)
set_target_properties(gpupool-client PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${version_script})
# nodelete: fork handlers and stream callbacks point into the library, so dlclose must not unload it.
target_link_options(gpupool-client PRIVATE LINKER:--version-script=${version_script} LINKER:-z,nodelete)
