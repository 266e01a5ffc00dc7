//! `codealign cfg`.

use crate::arguments::TargetOption;
use crate::{output, pages};
use anyhow::{Context, Result, ensure};
use codealign::{Detail, Policy};
use codealign_audit::{Audit, demangle};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// CLIF or Wasm, or a binary
    input: PathBuf,
    #[command(flatten)]
    target: TargetOption,
    /// The function to draw [default: the hottest by the profile, or the first that has a loop]
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Where to write the drawing: SVG, or Graphviz source if the name ends in .dot
    #[arg(short, long, value_name = "G.svg")]
    output: Option<PathBuf>,
}

pub fn run(options: &Options, policy: &Policy) -> Result<()> {
    output::check_outputs(
        policy.profile_inputs().chain([&*options.input]),
        [output::or_standard(&options.output)],
    )?;
    let subject =
        [super::subjects::open(&options.input, &options.target.get()?, policy, Detail::Blocks)?];
    let path = options.input.display();
    ensure!(
        subject[0].report().is_some() || *policy == Policy::default(),
        "{path}: policy flags apply to CLIF and Wasm, not to a binary"
    );
    let audit = Audit::new(&subject, Detail::Blocks, None, |_, _| {})?;

    let drawable = || {
        audit
            .sections
            .iter()
            .flat_map(|entry| entry.1.iter().map(move |function| (entry, function)))
            .filter(|(_, function)| !function.blocks.is_empty())
    };
    let ((section, functions), function) =
        match options.function.as_deref().map(|name| name.trim_start_matches('%')) {
            Some(wanted) => {
                let is_named = |name: &str| {
                    name == wanted
                        || name.rsplit("::").next() == Some(wanted)
                        || name.split('(').next() == Some(wanted)
                };
                drawable()
                    .find(|(_, function)| {
                        is_named(&function.name) || is_named(&demangle(&function.name))
                    })
                    .with_context(|| format!("{path}: has no function {wanted}"))?
            }
            None => {
                let hottest = drawable()
                    .filter(|(_, function)| function.counts.is_some_and(|it| it.bytes_run > 0))
                    .max_by_key(|(_, function)| function.counts.map(|it| it.bytes_run));
                let with_loop = || {
                    drawable()
                        .find(|(_, function)| function.blocks.iter().any(|block| block.is_loop_top))
                };
                hottest
                    .or_else(with_loop)
                    .or_else(|| drawable().next())
                    .with_context(|| format!("{path}: has no function to draw"))?
            }
        };
    let graph = pages::Graph::new(function, section.text(functions).list(function));
    let is_dot = options
        .output
        .as_ref()
        .and_then(|path| path.extension())
        .is_some_and(|extension| extension.eq_ignore_ascii_case("dot"));
    output::write_or_print(
        options.output.as_deref(),
        &if is_dot { graph.dot() } else { graph.svg() },
    )
}
