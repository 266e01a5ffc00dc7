//! What the profile says of a function as it is laid out, for its report.

use crate::cfg::{Cfg, Terminator};
use crate::ids::BlockId;
use crate::loops::Loops;
use crate::odds::Facts;
use crate::order::Cases;
use crate::policy::Rules;
use crate::profile::{Identity, Match};
use crate::report::Counts;
use crate::sequence::Sequence;
use crate::weigh::{Trust, Weigher, Weights};

#[derive(Debug, Default)]
pub(crate) struct Tally {
    /// The records of the profile that guides the layout, and of the one that only judges it.
    pub matches: Vec<Match>,
    pub judged_matches: Vec<Match>,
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
        let identity = identity.filter(|_| !cfg.blocks.is_empty());
        let mut look_up =
            |profile: Option<_>, identity: Option<Identity>, weights: &mut Weights| {
                let found = profile.zip(identity).map(|(profile, identity)| {
                    weigher.count(cfg, loops, profile, identity, weights)
                });
                found.unwrap_or_default()
            };
        self.is_judged = rules.judging_profile().is_some();
        let for_judging = identity.map(|identity| Identity { foreign_builds: &[], ..identity });
        self.judged_matches = look_up(rules.judging_profile(), for_judging, &mut self.judging);
        self.matches = look_up(rules.profile(), identity, weights);

        self.never_ran = !self.matches.is_empty()
            && weights.calls == 0.0
            && weights.blocks.iter().all(|&it| it == 0.0);
        if self.never_ran {
            weights.trust = Trust::None;
        }
        self.branches.clear();
    }

    /// Notes the facts and counts of each branch that ran, to fit the model on.
    pub fn keep_branches(&mut self, weigher: &mut Weigher, cfg: &Cfg, loops: &Loops) {
        if self.judged_matches.is_empty() {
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
        if !self.judged_matches.is_empty() {
            cases.divide_weights(hosts_cfg, &mut self.judging);
        }
    }

    pub fn sum_up(&mut self, cfg: &Cfg, sequence: &Sequence, guiding: &Weights) {
        self.counts = match self.is_judged {
            true if self.judged_matches.is_empty() => None,
            true => Some(sum(cfg, sequence, &self.judging)),
            false if self.matches.is_empty() => None,
            false if self.never_ran => Some(Counts::default()),
            false => Some(sum(cfg, sequence, guiding)),
        };
    }
}

fn sum(cfg: &Cfg, sequence: &Sequence, weights: &Weights) -> Counts {
    let (mut taken, mut dispatches, mut bytes) = (0.0, 0.0, 0.0);
    for piece in &sequence.pieces {
        bytes += weights.blocks[piece.block] * f64::from(piece.source_end() - piece.start);
        if let Some(branch) = piece.branch {
            let (if_taken, if_not) = weights.outcomes(cfg, piece.block);
            taken += if branch.is_for_taken_way { if_taken } else { if_not };
        }
    }
    for (id, block) in BlockId::all(cfg.blocks.len()).zip(&cfg.blocks) {
        if block.terminator == Terminator::Dispatches && cfg.cases_of(id).next().is_some() {
            dispatches += weights.blocks[id];
        }
    }
    let [calls, taken_branches, dispatches, bytes_run] =
        [weights.calls, taken, dispatches, bytes].map(|it| it.round() as u64);
    Counts { calls, taken_branches, dispatches, bytes_run }
}
