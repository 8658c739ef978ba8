# tests/fuzz/run builds these with clang, in a folder of their own. Other builds only list them, for clang-tidy.
function(gpupool_add_fuzzer name)
    add_executable(fuzz-${name} EXCLUDE_FROM_ALL ${ARGN})
    target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
    target_link_libraries(fuzz-${name} PRIVATE recordings)
endfunction()

gpupool_add_fuzzer(requests daemon.c mutate.c)
target_compile_definitions(fuzz-requests PRIVATE AIM=AIM_AT_DAEMON)
target_link_libraries(fuzz-requests PRIVATE gpupool-daemon-internal)

gpupool_add_fuzzer(record daemon.c mutate.c)
target_compile_definitions(fuzz-record PRIVATE AIM=AIM_AT_RESTART)
target_link_libraries(fuzz-record PRIVATE gpupool-daemon-internal)

gpupool_add_fuzzer(replies replies.c mutate.c)
target_link_libraries(fuzz-replies PRIVATE gpupool-client-internal)

gpupool_add_fuzzer(safetensors safetensors.c)
target_link_libraries(fuzz-safetensors PRIVATE gpupool-ctl-internal)

# Only the product's coverage should steer the fuzzers.
if(GPUPOOL_SANITIZE MATCHES fuzzer)
    foreach(target fuzz-requests fuzz-record fuzz-replies fuzz-safetensors recordings gpupool-test-support)
        target_compile_options(${target} PRIVATE -fno-sanitize=fuzzer-no-link)
    endforeach()
endif()
