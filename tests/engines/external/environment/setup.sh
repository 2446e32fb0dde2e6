#!/usr/bin/env bash
# Makes one virtual environment in which hpo and the real vLLM and SGLang run on a CPU. For tests only.
#
#   setup.sh VENV
#
# It takes about 6 minutes and 4 GB. An engine that this machine cannot run is left out, with the reason in VENV/skipped.
set -euo pipefail
venv=$(realpath -m "$1") here=$(dirname "$(realpath "$0")") work=$(mktemp -d)
project=$here/../../../.. vllm=0.32.0 sglang=0.5.23
trap 'rm -rf "$work"' EXIT

rm -rf "$venv"
"${PYTHON:-python3}" -m venv "$venv"
mkdir "$venv/skipped"
source "$venv/bin/activate"
export SSL_CERT_FILE=${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt} UV_LINK_MODE=copy
# pip, and not uv, for torch: it takes a CPU build where the machine has one.
pip install -q -c "$project/constraints.txt" -e "$project" pytest hypothesis uv ninja
uv pip install -q -U pip 'setuptools>=78,<81' setuptools-scm setuptools-rust wheel
site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

skip() { echo "$2" >"$venv/skipped/$1"; echo "Leaving out $1: $2" >&2; }

install_vllm() {
    # Its wheel has no CPU kernels, so those come from its source package.
    VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$vllm \
        pip download -q --no-deps --no-binary vllm --no-build-isolation -d "$work" "vllm==$vllm"
    tar xf "$work/vllm-$vllm.tar.gz" -C "$work"
    uv pip install -q --no-deps "vllm==$vllm"
    uv pip install -q -r "$work/vllm-$vllm/requirements/common.txt" numba==0.65.0 num2words
    python "$here/build_vllm.py" "$work/vllm-$vllm" "$work/build"
}

install_sglang() {
    # Without its pins, which conflict with vLLM's, and with a placeholder for its compiled kernels.
    uv pip install -q --no-deps "sglang==$sglang" torchvision==0.28.0
    uv pip install -q -r "$here/sglang-requirements.txt"
    : >"$site/torchvision/_meta_registrations.py"  # It cannot register its operators beside a CPU build of torch.
    cp -r "$here/sgl_kernel" "$site/"
}

if [[ $(uname -sm) != "Linux x86_64" ]] || ! grep -qw avx2 /proc/cpuinfo; then
    for engine in vllm sglang; do skip $engine "this set-up needs Linux on x86-64 with AVX2, and this is $(uname -sm)"; done
else
    if command -v g++ >/dev/null; then install_vllm; else skip vllm "building its CPU kernels needs g++"; fi
    install_sglang
fi
python -m compileall -q -j 0 "$site"/{vllm,sglang,transformers} >/dev/null || true  # Some files are not for this Python.
