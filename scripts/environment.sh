# Sourced by the other scripts. `install EXTRAS` makes .venv, installs the project in it unless that is done already,
# and puts it on PATH. PYTHON chooses the interpreter, and FSOD_DEPLOY_VENV another place.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${FSOD_DEPLOY_VENV:-$root/.venv}

activate() {
    [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
    export PATH="$venv/bin:$PATH"
}

install() {
    local stamp="$venv/installed-$1" wanted
    wanted="$root $(cksum <"$root/pyproject.toml")"
    activate
    if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
        echo "Installing fsod-deploy[$1] in $venv. The first time takes a few minutes." >&2
        (cd "$root" && python -m pip install --quiet --editable ".[$1]")
        echo "$wanted" >"$stamp"
    fi
}

# On Linux, PyPI's PyTorch cannot be imported without 4 GB of CUDA. Without a GPU, this installs a build for the CPU
# first, if an index lists one. pip's own index is asked, and then FSOD_DEPLOY_TORCH_INDEX. That is PyTorch's by
# default, unless pip was told which index to use.
torch_without_cuda() {
    activate
    if [[ $(uname -s) != Linux ]] || nvidia-smi --list-gpus &>/dev/null; then return; fi
    if python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; then return; fi
    local second=https://download.pytorch.org/whl/cpu index pins
    if [[ $(python -m pip config list) =~ \.(index-url|no-index)= ]]; then second=; fi
    for index in "" ${FSOD_DEPLOY_TORCH_INDEX-$second}; do
        local from=(${index:+--index-url "$index"})
        if pins=$(python "$root/scripts/cpu_builds.py" "${from[@]}"); then
            echo "No NVIDIA GPU was found. Installing" $pins", without CUDA." >&2
            if python -m pip install --quiet --no-deps "${from[@]}" $pins; then return; fi
        fi
    done
    echo "No NVIDIA GPU was found, but no index offers this PyTorch without CUDA. Installing the usual build." >&2
}
