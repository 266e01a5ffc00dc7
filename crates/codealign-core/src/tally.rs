//! What the profile says of a function as it is laid out, for its report.

use crate::arch::{Decoder, Test};
use crate::cfg::{Cfg, Terminator};
use crate::ids::BlockId;
use crate::loops::Loops;
use crate::odds::Facts;
use crate::order::Cases;
use crate::phases::Phases;
use crate::policy::Rules;
use crate::profile::Identity;
use crate::report::{Counts, Matches};
use crate::weigh::{Trust, Weigher, Weights};
use std::ops::Range;

#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub matches: Matches,
    judging: Weights,
    is_judged: bool,
    never_ran: bool,
    pub counts: Option<Counts>,
    /// Under a policy that asks for them, the facts and counts of the ways of each branch that ran.
    pub branches: Vec<([Facts; 2], [f64; 2])>,
}

impl Tally {
    /// Looks the function up in both profiles. `weights` get the guiding one's counts, if it ran.
    pub fn count(
        &mut self,
        weigher: &mut Weigher,
        cfg: &Cfg,
        loops: &Loops,
        rules: &Rules,
        identity: Option<Identity>,
        weights: &mut Weights,
    ) {
        let identity = if cfg.blocks.is_empty() { None } else { identity };
        let mut look_up =
            |profile: Option<_>, identity: Option<Identity>, weights: &mut Weights| {
                let found = profile.zip(identity).map(|(profile, identity)| {
                    weigher.count(cfg, loops, profile, identity, weights)
                });
                found.unwrap_or_default()
            };
        self.is_judged = rules.judging_profile().is_some();
        let for_judging = identity.map(|identity| Identity { foreign_builds: &[], ..identity });
        self.matches.judging = look_up(rules.judging_profile(), for_judging, &mut self.judging);
        self.matches.guiding = look_up(rules.profile(), identity, weights);

        self.never_ran = !self.matches.guiding.is_empty()
            && weights.calls == 0.0
            && weights.blocks.iter().all(|&it| it == 0.0);
        if self.never_ran {
            weights.trust = Trust::None;
        }
        self.branches.clear();
    }

    /// Notes the facts and counts of each branch that ran, to fit the model on.
    pub fn keep_branches(&mut self, weigher: &mut Weigher, cfg: &Cfg, loops: &Loops) {
        if self.matches.judging.is_empty() {
            return;
        }
        weigher.find_odds(cfg, loops);
        for block in BlockId::all(cfg.blocks.len()).filter(|&it| self.judging.blocks[it] > 0.0) {
            let counts = self.judging.outcomes(cfg, block).into();
            self.branches
                .extend(weigher.odds.facts_of(cfg, loops, block).map(|facts| (facts, counts)));
        }
    }

    pub fn never_ran(&self) -> bool {
        self.never_ran
    }

    pub fn divide_weights(&mut self, cases: &Cases, hosts_cfg: &Cfg) {
        if !self.matches.judging.is_empty() {
            cases.divide_weights(hosts_cfg, &mut self.judging);
        }
    }

    /// `bytes` are the function as `phases` have laid it out.
    pub fn sum_up(&mut self, cfg: &Cfg, phases: &Phases, bytes: &[u8]) {
        self.counts = match self.is_judged {
            true if self.matches.judging.is_empty() => None,
            true => Some(sum(cfg, phases, bytes, &self.judging)),
            false if self.matches.guiding.is_empty() => None,
            false if self.never_ran => Some(Counts::default()),
            false => Some(sum(cfg, phases, bytes, &phases.weights)),
        };
    }
}

fn count_instructions(decoder: &mut Decoder, range: Range<u32>) -> f64 {
    let starts = std::iter::successors(Some(range.start), |&at| {
        Some(at + decoder.skim(at).or_else(|| Some(decoder.decode(at)?.len))?)
    });
    starts.take_while(|&at| at < range.end).count() as f64
}

fn sum(
    cfg: &Cfg,
    Phases { sequence, layout, .. }: &Phases,
    output: &[u8],
    weights: &Weights,
) -> Counts {
    let mut decoder = Decoder::new(sequence.arch, output);
    let mut taken: f64 = 0.0;
    let mut dispatches: f64 = 0.0;
    let mut bytes: f64 = 0.0;
    let mut instructions: f64 = 0.0;
    for (position, piece) in sequence.pieces.iter().enumerate() {
        let mut runs = weights.blocks[piece.block];
        if runs == 0.0 {
            continue;
        }
        bytes += runs * f64::from(piece.source_end() - piece.start);
        let start = layout.offset(position).0;
        if piece.is_code() {
            instructions += runs * count_instructions(&mut decoder, start..start + piece.body_len);
        }
        if let Some(branch) = piece.branch {
            let (if_taken, if_not) = weights.outcomes(cfg, piece.block);
            let own = if branch.is_for_taken_way { if_taken } else { if_not };
            taken += own;
            instructions += if branch.test == Test::ALWAYS { own } else { runs };
            runs -= own;
        }
        if piece.falls_through && position + 1 < sequence.pieces.len() {
            let pad = start + layout.slots[position].size..layout.offset(position + 1).0;
            instructions += runs.max(0.0) * count_instructions(&mut decoder, pad);
        }
    }
    for (id, block) in BlockId::all(cfg.blocks.len()).zip(&cfg.blocks) {
        if block.terminator == Terminator::Dispatches && cfg.cases_of(id).next().is_some() {
            dispatches += weights.blocks[id];
        }
    }
    Counts {
        calls: weights.calls.round() as u64,
        taken_branches: taken.round() as u64,
        dispatches: dispatches.round() as u64,
        instructions: instructions.round() as u64,
        bytes_run: bytes.round() as u64,
    }
}
