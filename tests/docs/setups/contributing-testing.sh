# shellcheck shell=bash
ln -s "${built:?}" build
