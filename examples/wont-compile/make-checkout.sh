#!/bin/sh
# Creates DIRECTORY, a checkout with two branches and a submodule, and DIRECTORY-units, its origin.
set -eu
script_directory=$(cd "$(dirname "$0")" && pwd)
directory=$(realpath "${1:?usage: make-checkout.sh DIRECTORY}")

commit() {
  git add --all
  git -c user.name=example -c user.email=example@example.invalid commit --quiet --message "$1"
}

mkdir "$directory" "$directory-units"
cd "$directory-units"
git init --quiet --initial-branch main
cp "$script_directory/units/metres.hpp" .
commit "Add metres"

cd "$directory"
git init --quiet --initial-branch stable
cp "$script_directory"/project/* .
echo dist >.gitignore
git -c protocol.file.allow=always submodule --quiet add "$directory-units" third_party/units
commit "Measure in metres"

# On main, the dependency has renamed its header.
git switch --quiet --create main
(cd third_party/units && git mv metres.hpp length.hpp && commit "Rename the header")
sed -i s/metres.hpp/length.hpp/ ./*.cpp
commit "Follow the new header"

git switch --quiet --recurse-submodules stable
