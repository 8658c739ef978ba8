# What must never change: the library's ABI, the protocol and the restart record.
# docs/contributing/testing.md describes the checks.
set(generated ${PROJECT_BINARY_DIR}/generated/tests/compat/recording.pb-c)
add_custom_command(OUTPUT ${generated}.c ${generated}.h
    COMMAND ${PROTOC_C} -I${PROJECT_SOURCE_DIR} --c_out=${PROJECT_BINARY_DIR}/generated
        ${CMAKE_CURRENT_SOURCE_DIR}/recording.proto
    DEPENDS recording.proto)

add_library(recordings STATIC ${generated}.c compare.c fields.c ids.c player.c recording.c schema.c scripts.c store.c)
target_link_libraries(recordings PUBLIC gpupool-test-support)

set(recorded ${CMAKE_CURRENT_SOURCE_DIR}/recorded)
add_executable(test_recorded test_recorded.c)
target_compile_definitions(test_recorded PRIVATE RECORDED="${recorded}")
gpupool_use_targets(test_recorded recordings gpupool-client PkgConfig::CMOCKA gpupoold)
gpupool_add_test(compat/recorded test_recorded proof GPUPOOL_TEST_DEVICE=host)

if(NOT GPUPOOL_SANITIZE)
    gpupool_add_test(compat/abi "${CMAKE_CURRENT_SOURCE_DIR}/abi;check;$<TARGET_FILE:gpupool-client>" proof)
endif()

add_executable(compat-record record.c recorder.c)
gpupool_use_targets(compat-record recordings gpupool-client gpupoold)
# A hello carries the command line, so that names no folder.
add_custom_target(renew-compat
    COMMAND ${CMAKE_COMMAND} -E env PATH=$<TARGET_FILE_DIR:compat-record> compat-record .
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/abi renew $<TARGET_FILE:gpupool-client>
    WORKING_DIRECTORY ${recorded}
    DEPENDS compat-record
    VERBATIM)
