# shellcheck shell=bash
complete -o default -W '--listen --socket --timeout --help --version' gpupool-exporter
