# shellcheck shell=bash
# Shared by `.ci/cross` and the scripts that it calls.

# shellcheck disable=SC2034
tools="${CHARRNN_CI_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/charrnn-ci}"

install_packages() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "$@"
}
