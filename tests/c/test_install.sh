#!/bin/sh
# Installs the library, moves the prefix, and builds and runs the program of docs/reference/c-api.md against it,
# first through the CMake package and then through pkg-config.
# Usage: test_install.sh SOURCE_FOLDER BUILD_FOLDER
set -eu
source=$1 build=$2 cmake=${CMAKE:-cmake}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$cmake" --install "$build" --prefix "$work/first"
mv "$work/first" "$work/prefix"
cp "$source/tests/c/install/CMakeLists.txt" "$work"
awk '/^```c$/ { inside = 1; next } inside && /^```$/ { exit } inside' "$source/docs/reference/c-api.md" >"$work/main.c"
expected="1 2 3"

"$cmake" -S "$work" -B "$work/build" -DCMAKE_PREFIX_PATH="$work/prefix"
"$cmake" --build "$work/build"
test "$("$work/build/main")" = "$expected"

PKG_CONFIG_LIBDIR=$(dirname "$(find "$work/prefix" -name regard.pc)")
export PKG_CONFIG_LIBDIR PKG_CONFIG_PATH=
# shellcheck disable=SC2046
"${CC:-cc}" -std=c11 -Wall -Wextra -Wpedantic -Werror "$work/main.c" $(pkg-config --cflags --libs regard) -o "$work/main"
test "$(LD_LIBRARY_PATH=$(pkg-config --variable=libdir regard) "$work/main")" = "$expected"
