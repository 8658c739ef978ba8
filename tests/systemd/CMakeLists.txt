# The test itself needs root and a network, so it is an option of tests/run and not known to ctest.
add_executable(systemd-test-client client.c)
target_link_libraries(systemd-test-client PRIVATE gpupool-test-support gpupool-client)
