//! The real planner of each of 50 nodes that leave 3 groups together, on a virtual clock.

use lastcall::agent::bookkeeping::Bookkeeping;
use lastcall::config::Config;
use lastcall::config::cli::{AgentSettings, Settings};
use lastcall::model::notice::{Cause, Notice, Source};
use lastcall::model::time::{Time, millis, seconds};
use lastcall::model::{
    Action, Discovered, DiscoveredTarget, Health, Hook, Instance, Membership, NodeIdentity, Observation, Outcome,
    Target, TargetGroup, TargetHealth,
};
use lastcall::plan::plan;

const NODES: u32 = 50;
const GROUPS: usize = 3;

/// The seconds at which each read of the crowd is made. The targets drain for `delay` seconds from the start, and
/// `discovery` changes the whole findings into what is known in a given second.
fn reads(delay: u64, discovery: fn(u64, &mut Discovered), earlier_survey: bool) -> Vec<u64> {
    let policy = Config::read(&Settings::default(), &AgentSettings::default(), |_| None).ok().unwrap().policy;
    let (began, mut reads) = (Time::default() + seconds(1_000_000), Vec::new());
    let target = Target { id: "i-0".into(), port: Some(80), ..Target::default() };
    let found = |index: usize| DiscoveredTarget {
        group: TargetGroup(format!("arn:/{index}")),
        target: target.clone(),
        deregister_at: None,
        delay: Some(seconds(delay)),
        network: false,
    };
    for place in 0..NODES {
        let instance = Instance { id: target.id.clone(), ..Instance::default() };
        let mut books =
            Bookkeeping::new(instance, NodeIdentity::None, false, began, f64::from(place) / f64::from(NODES));
        books.observe(Observation::Heard(Notice::new(Cause::Termination, Source::Imds, began)), began, 0.0);
        let mut has_finished = false;
        for half_second in 0..400 {
            let (now, second) = (began + millis(half_second * 500), half_second / 2);
            let mut findings = Discovered {
                targets: (0..GROUPS).map(found).collect(),
                unread: Some(0),
                draining_nodes: NODES,
                error: None,
            };
            let is_later_survey = earlier_survey && second > 0;
            if is_later_survey || !earlier_survey {
                discovery(second, &mut findings);
            }
            let asked = began + seconds(is_later_survey.into());
            if books.picture.discovery != Some((asked, findings.clone())) {
                books.observe(Observation::Discovered(asked, findings), now, 0.0);
            }
            let plan = plan(&policy, &books.picture, &books.plan.saved, now);
            has_finished = plan.saved.drain.as_ref().is_some_and(|drain| drain.load_balancers_left.is_some());
            for action in books.adopt(plan, now).calls {
                let outcome = match action {
                    Action::ReadTargets(_) => {
                        reads.push(second);
                        let draining = TargetHealth { target: target.clone(), health: Health::Draining };
                        Outcome::Targets(Vec::from_iter((second < delay).then_some(draining)))
                    }
                    Action::ReadMembership => {
                        let state = if second < delay { "Terminating" } else { "Terminating:Wait" };
                        Outcome::Membership(Some(Membership { group: "workers".into(), state: state.into() }))
                    }
                    Action::ReadHooks(_) => Outcome::Hooks(vec![Hook {
                        name: "lastcall".into(),
                        heartbeat: seconds(300),
                        global_timeout: seconds(30_000),
                        target_arn: None,
                        abandons: false,
                    }]),
                    _ => Outcome::Done,
                };
                books.observe(Observation::Answered(Box::new(action), Ok(outcome)), now, 0.0);
            }
        }
        assert!(has_finished, "node {place} never left its groups");
    }
    reads.sort();
    reads
}

/// No 5 s may take more than the account's burst of 40, less what the discovery may have used.
fn assert_spread(reads: &[u64]) {
    assert!(reads.len() >= NODES as usize * GROUPS);
    assert!(reads.windows(41).all(|run| run[40] - run[0] >= 5), "{reads:?}");
}

#[test]
fn targets_that_auto_scaling_deregistered_together_are_not_read_together() {
    for delay in [60, 100] {
        assert_spread(&reads(delay, |_, _| {}, false));
    }
}

#[test]
fn an_error_of_the_survey_does_not_set_off_every_read() {
    let discovery = |second: u64, findings: &mut Discovered| {
        findings.unread = Some(100_u64.saturating_sub(second) as usize);
        findings.error = (40..90).contains(&second).then(|| "timed out".into());
    };
    assert_spread(&reads(5, discovery, false));
}

#[test]
fn a_survey_that_is_no_longer_wanted_holds_up_no_read() {
    assert_spread(&reads(5, |_, findings| findings.unread = Some(1), true));
}
