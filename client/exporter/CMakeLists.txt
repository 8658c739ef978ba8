# A program of its own, so that gpupoolctl, which goes into containers and the wheel, needs no HTTP library.
pkg_check_modules(EVHTTP REQUIRED IMPORTED_TARGET libevent_core libevent_extra)

add_executable(gpupool-exporter main.c scrape.c)
target_link_libraries(gpupool-exporter PRIVATE gpupool-common PkgConfig::EVHTTP)
add_dependencies(gpupool-exporter gpupoolctl)
install(TARGETS gpupool-exporter)
