# Shared by the scripts in this folder. Sourcing it moves to the top of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -d "$HOME/.cargo/bin" ] && PATH="$PATH:$HOME/.cargo/bin"

# The versions of SGLang to set up and test, newest first.
read -ra sglangs <<<"${TEST_SGLANG_VERSIONS:-1.0.1 0.5.23 0.5.21}"

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

# Installs those of these Debian packages that are missing, or prints the command that would.
need_packages() {
  local missing=() package as_root=()
  if ! command -v dpkg-query >/dev/null; then
    say "not a Debian system: make sure that you have the equivalent of: $*"
    return
  fi
  for package; do
    dpkg-query -W -f='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  if [ "$(id -u)" != 0 ]; then
    sudo -n true 2>/dev/null ||
      die "system packages are missing. Run this, then try again:
  sudo apt-get update && sudo apt-get install -y ${missing[*]}"
    as_root=(sudo -n)
  fi
  say "installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Installs prebuilt programs from conda-forge into .venv-tools/bin. Each argument is NAME=VERSION.
need_programs() {
  local missing=() program verb=create
  for program; do
    compgen -G ".venv-tools/conda-meta/${program/=/-}-*.json" >/dev/null || missing+=("$program")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  command -v micromamba >/dev/null ||
    die "micromamba is needed to fetch ${missing[*]}; see https://mamba.readthedocs.io"
  [ ! -d .venv-tools/conda-meta ] || verb=install
  say "installing ${missing[*]} into .venv-tools"
  micromamba "$verb" --quiet --yes --prefix "$PWD/.venv-tools" --override-channels \
    --channel conda-forge "${missing[@]}" >/dev/null
}
