//! Deregisters the targets of many questions with one call for each group.

use std::collections::BTreeSet;

use super::calls::AwsOutcome;
use super::protocol::{QuestionId, Reply};
use crate::model::{Target, TargetGroup};

/// AWS states no limit. This keeps a request small, and the search for an invalid target short.
const LARGEST_BATCH: usize = 200;

#[derive(Default)]
pub struct Batches {
    /// In the order in which they are served.
    waiting: Vec<Waiting>,
    /// The groups that have a call under way.
    busy: BTreeSet<TargetGroup>,
    parts: u64,
}

struct Waiting {
    question: QuestionId,
    group: TargetGroup,
    target: Target,
    /// Targets share a call only within a part. Each half of a refused batch gets its own.
    part: u64,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Gathering,
    Due,
    Sent,
}

impl Batches {
    pub fn add(&mut self, question: QuestionId, group: &TargetGroup, targets: &[Target]) {
        self.waiting.extend(targets.iter().map(|target| Waiting {
            question,
            group: group.clone(),
            target: target.clone(),
            part: 0,
            stage: Stage::Gathering,
        }));
    }

    pub fn retain(&mut self, is_kept: impl Fn(QuestionId) -> bool) {
        self.waiting.retain(|waiting| is_kept(waiting.question));
    }

    pub fn make_due(&mut self) {
        let gathering = self.waiting.iter_mut().filter(|waiting| waiting.stage == Stage::Gathering);
        gathering.for_each(|waiting| waiting.stage = Stage::Due);
    }

    pub fn calls_under_way(&self) -> usize {
        self.busy.len()
    }

    fn first_due(&self) -> Option<&Waiting> {
        self.waiting.iter().find(|waiting| waiting.stage == Stage::Due && !self.busy.contains(&waiting.group))
    }

    pub fn has_due(&self) -> bool {
        self.first_due().is_some()
    }

    pub fn next(&mut self) -> Option<(TargetGroup, Vec<Target>)> {
        let (group, part) = self.first_due().map(|first| (first.group.clone(), first.part))?;
        let batch = self.waiting.iter_mut().filter(|waiting| waiting.group == group && waiting.part == part);
        let send = |waiting: &mut Waiting| {
            waiting.stage = Stage::Sent;
            waiting.target.clone()
        };
        let targets: BTreeSet<Target> = batch.take(LARGEST_BATCH).map(send).collect();
        self.busy.insert(group.clone());
        Some((group, targets.into_iter().collect()))
    }

    /// Returns the questions that this outcome settles.
    pub fn record(&mut self, group: &TargetGroup, size: usize, outcome: AwsOutcome) -> Vec<(QuestionId, Reply)> {
        self.busy.remove(group);
        let is_sent = |waiting: &mut Waiting| waiting.stage == Stage::Sent && waiting.group == *group;
        let mut sent: Vec<Waiting> = self.waiting.extract_if(.., is_sent).collect();
        sent.iter_mut().for_each(|waiting| waiting.stage = Stage::Due);
        let questions: BTreeSet<QuestionId> = sent.iter().map(|waiting| waiting.question).collect();
        match outcome {
            AwsOutcome::Throttled(_) => drop(self.waiting.splice(..0, sent)),
            AwsOutcome::Failed(error) => {
                self.retain(|question| !questions.contains(&question));
                return questions.into_iter().map(|question| (question, Reply::Failed(error.clone()))).collect();
            }
            AwsOutcome::InvalidTarget if size > 1 => {
                let half = sent.len() / 2;
                for (index, waiting) in sent.iter_mut().enumerate() {
                    waiting.part = self.parts + 1 + u64::from(index >= half);
                }
                self.parts += 2;
                self.waiting.extend(sent);
            }
            // A single target that AWS does not know is in no group.
            _ => {}
        }
        let unsettled: BTreeSet<QuestionId> = self.waiting.iter().map(|waiting| waiting.question).collect();
        questions.difference(&unsettled).map(|question| (*question, Reply::Done)).collect()
    }
}
