//! The RPM package.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{DESCRIPTION, NAME, SUMMARY, VERSION};

const LICENCE: &str = env!("CARGO_PKG_LICENSE");

/// Makes a package of `root` in `output`. `sh` is in a scratch folder.
pub(crate) fn pack(sh: &Shell, root: &Path, output: &Path) -> Result<PathBuf> {
    // Only Debian's zsh looks in the first.
    let zsh = root.join("usr/share/zsh");
    fs::rename(zsh.join("vendor-completions"), zsh.join("site-functions"))?;
    let file = format!("{NAME}-{VERSION}-1.{ARCH}.rpm");
    sh.write_file("package.spec", spec(root))?;
    let macros = [
        format!("_topdir {}", sh.current_dir().display()),
        format!("_rpmdir {}", output.display()),
        format!("_rpmfilename {file}"),
    ];
    let macros = macros
        .iter()
        .flat_map(|definition| ["--define", definition]);
    cmd!(sh, "rpmbuild --quiet -bb {macros...} package.spec").read()?;
    Ok(output.join(file))
}

/// rpmbuild adds the libraries that the binaries need.
fn spec(root: &Path) -> String {
    format!(
        "\
%global debug_package %{{nil}}
%global __os_install_post %{{nil}}
%global _build_id_links none

Name: {NAME}
Version: {VERSION}
Release: 1
Summary: {SUMMARY}
License: {LICENCE}
Provides: passt = %{{version}}
Conflicts: passt

%description
{DESCRIPTION}

%install
mkdir -p %{{buildroot}}
cp -a {root:?}/usr %{{buildroot}}

%files
%defattr(-, root, root)
/usr/bin/*
/usr/lib/systemd/user/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/{NAME}
%doc /usr/share/man/man1/*
"
    )
}
