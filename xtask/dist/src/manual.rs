//! What goes in `share`: manual pages and completions from the option definitions, and the docs.

#[path = "../../../bins/passt-repair/src/command.rs"]
mod passt_repair;
#[path = "../../../bins/pesto/src/command.rs"]
mod pesto;

use std::path::Path;

use anyhow::Result;
use clap::Command;
use clap_complete::Shell::{Bash, Fish, Zsh};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};
use passt_daemon::Mode;
use xshell::{Shell, cmd};

use crate::{NAME, VERSION};

/// The programs that are shipped. Each displays as its name.
pub(crate) fn programs() -> [Command; 4] {
    [
        passt_daemon::command(Mode::Passt),
        passt_daemon::command(Mode::Pasta),
        pesto::command(),
        passt_repair::command(),
    ]
}

/// Fills `share`. `sh` is in the workspace.
pub(crate) fn write(sh: &Shell, share: &Path) -> Result<()> {
    for mut program in programs() {
        let name = program.to_string();
        let page = share.join(format!("man/man1/{name}.1"));
        sh.write_file(&page, manual_page(&program)?)?;
        cmd!(sh, "gzip --best --no-name {page}").quiet().run()?;
        for (shell, path) in [
            (Bash, format!("bash-completion/completions/{name}")),
            (Zsh, format!("zsh/vendor-completions/_{name}")),
            (Fish, format!("fish/vendor_completions.d/{name}.fish")),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut program, &name, &mut script);
            sh.write_file(share.join(path), script)?;
        }
    }
    let doc = share.join("doc").join(NAME);
    let licences = [
        sh.read_file("LICENSE-MIT")?,
        sh.read_file("LICENSE-APACHE")?,
    ];
    let choice = "You may choose either of these two licences.\n\n";
    sh.write_file(
        doc.join("copyright"),
        format!("{choice}{}", licences.join("\n")),
    )?;
    cmd!(
        sh,
        "cp --recursive --no-preserve=mode docs/. CHANGELOG.md {doc}"
    )
    .quiet()
    .run()?;
    Ok(())
}

fn manual_page(program: &Command) -> Result<Vec<u8>> {
    // No date, so that builds repeat. An empty one would let the next field take its place.
    let man = Man::new(program.clone())
        .date(" ")
        .source(format!("{NAME} {VERSION}"));
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;

    let mut end = Roff::new();
    // The help ends with tables, whose lines must not be joined.
    end.control("SH", ["USAGE"]).control("nf", []);
    let tables = program.get_after_help().map(ToString::to_string);
    for line in tables.unwrap_or_default().lines() {
        end.text([roman(line)]);
    }
    let others = programs()
        .into_iter()
        .filter(|other| other.get_name() != program.get_name());
    let others: String = others.map(|other| format!("{other}(1), ")).collect();
    end.control("fi", []).control("SH", ["SEE ALSO"]);
    end.text([roman(format!(
        "{others}and the manual in share/doc/{NAME}."
    ))]);
    end.to_writer(&mut page)?;
    Ok(page)
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    use super::programs;
    use crate::WORKSPACE;

    const HEAD: &str = "\
# Options

This is each program's `--help`, generated from its parser.
";

    #[test]
    fn the_reference_of_options_is_current() {
        let mut page = HEAD.to_owned();
        for program in programs() {
            let name = program.to_string();
            // Unwrapped, since clap wraps only if some other package asks for that feature.
            let help = program.term_width(0).render_help().to_string();
            page += &format!("\n## {name}\n\n```text\n{}\n```\n", help.trim_end());
        }
        let path = format!("{WORKSPACE}/docs/options.md");
        if env::var_os("UPDATE_DOCS").is_some() {
            fs::write(&path, &page).unwrap();
        }
        assert!(
            fs::read_to_string(path).unwrap() == page,
            "docs/options.md is stale: run UPDATE_DOCS=1 cargo test -p passt-dist --bins"
        );
    }
}
