# Sourced by the other scripts in this directory. Set PYTHON to build the environments with that
# interpreter instead of the version in .python-version.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Print the path of the interpreter. If PATH has none of this version, uv finds or downloads one.
find_python() {
    local version uv
    version=$(cat "$root/.python-version")
    if [ -n "${PYTHON:-}" ]; then
        "$PYTHON" -c 'import sys; print(sys.executable)'
    elif ! (cd "$root" && "python$version" -c 'import sys; print(sys.executable)' 2>/dev/null); then
        if ! uv=$(command -v uv); then
            python3 -m venv "$root/.venv-uv" && "$root/.venv-uv/bin/pip" install --quiet uv >&2
            uv="$root/.venv-uv/bin/uv"
        fi
        "$uv" python find --system "$version" 2>/dev/null ||
            { "$uv" python install --no-bin "$version" >&2 && "$uv" python find --system "$version"; }
    fi
}

# use_venv NAME INSTALL: activate the environment NAME, first running INSTALL if it is out of date.
use_venv() {
    local venv="$root/$1" python expected
    expected=$(cat "$root"/{.python-version,pyproject.toml,tools/venv.sh} | cksum)
    if [ "$(cat "$venv/.installed" 2>/dev/null)" != "$expected" ]; then
        python=$(find_python)
        [ "$("$venv/bin/python" -V 2>/dev/null)" = "$("$python" -V)" ] || "$python" -m venv --clear "$venv"
        echo "Installing into $venv" >&2
        (cd "$root" && PATH="$venv/bin:$PATH" "$2" >&2)
        echo "$expected" >"$venv/.installed"
    fi
    export VIRTUAL_ENV="$venv" PATH="$venv/bin:$PATH"
}

# install_package [PIP_ARGUMENT...]: one pip call, so that pip resolves a consistent set of versions.
install_package() {
    python -m pip install --quiet --editable ".[plot]" "$@"
    chainer-compat install-chainer
}

install_for_development() {
    install_package --group dev
    python -m pip install --quiet --no-deps --group oracles
}
