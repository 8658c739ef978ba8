# What containers run as gpupoolctl. Its start is written in assembly, for two kinds of processor.
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
    return()
endif()

add_executable(gpupool-launcher launcher.c)
set_target_properties(gpupool-launcher PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
target_compile_options(gpupool-launcher PRIVATE -ffreestanding -fno-stack-protector -fno-sanitize=all -fno-lto)
target_link_options(gpupool-launcher PRIVATE -nostdlib -static-pie -fno-sanitize=all)
install(TARGETS gpupool-launcher RUNTIME DESTINATION ${GPUPOOL_PRIVATE_DIR})
