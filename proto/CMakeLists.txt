pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET GLOBAL libprotobuf-c)
find_program(PROTOC_C protoc-c REQUIRED)

set(generated_dir ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated_dir})
file(GLOB protos CONFIGURE_DEPENDS *.proto)
foreach(proto IN LISTS protos)
    get_filename_component(name ${proto} NAME_WE)
    list(APPEND generated ${generated_dir}/proto/${name}.pb-c.c ${generated_dir}/proto/${name}.pb-c.h)
endforeach()
add_custom_command(OUTPUT ${generated}
    COMMAND ${PROTOC_C} -I${PROJECT_SOURCE_DIR} --c_out=${generated_dir} ${protos}
    DEPENDS ${protos})

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(gpupool-proto STATIC ${sources} ${generated})
target_include_directories(gpupool-proto SYSTEM PUBLIC ${generated_dir})
target_link_libraries(gpupool-proto PUBLIC gpupool-common PkgConfig::PROTOBUF_C)
