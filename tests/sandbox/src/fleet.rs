//! Fleets of real agent processes, for the tests to check and the benchmark to time.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::aws::{Balancer, GROUP, event};
use crate::{Agent, Machine, World, eventually, millis, seconds, until};

#[derive(Clone, Copy)]
pub struct Shape {
    pub nodes: usize,
    /// How many of them go at once.
    pub leaving: usize,
    /// Instance groups in the cluster's VPC.
    pub candidates: usize,
    /// Groups of another VPC, and `ip` and Lambda groups.
    pub others: usize,
    /// The groups that hold the cluster's nodes, three a node.
    pub used: usize,
    /// The agents finish their first survey before the notices come.
    pub surveyed: bool,
    /// The groups in use are the Auto Scaling group's own, and drain for a minute before its hooks begin.
    pub attached: bool,
    /// The deregistration delay of the other groups, in seconds.
    pub delay: u64,
}

impl Shape {
    /// The fleet of the design's table.
    pub const TWENTY: Self = Self {
        nodes: 20,
        leaving: 20,
        candidates: 200,
        others: 100,
        used: 30,
        surveyed: false,
        attached: false,
        delay: 5,
    };
    /// Fifty nodes in an account of three groups.
    pub const FIFTY: Self =
        Self { nodes: 50, leaving: 50, candidates: 3, others: 0, used: 3, surveyed: true, attached: false, delay: 20 };
}

pub struct Departure {
    pub deregistered: Duration,
    pub completed: Duration,
    /// Elastic Load Balancing calls since the notices.
    pub calls: usize,
    pub throttled: usize,
    pub agents: Vec<Agent>,
}

/// Makes the account's groups, and registers each machine in three, spread over the listing.
pub fn make_groups(world: &World, machines: &[Machine], shape: Shape) {
    let mut account = world.aws.account();
    for index in 0..shape.candidates {
        account.add_balancer(Balancer::application(&format!("candidate-{index:04}"), shape.delay));
    }
    for index in 0..shape.others {
        let other = Balancer::application(&format!("other-{index:04}"), 300);
        account.add_balancer(match index % 3 {
            0 => Balancer { vpc: "vpc-0b0b0b0b".into(), ..other },
            1 => Balancer { target_type: "ip".into(), ..other },
            _ => Balancer { target_type: "lambda".into(), ..other },
        });
    }
    let mut attached = BTreeSet::new();
    for (index, machine) in machines.iter().enumerate() {
        for slot in 0..3 {
            let group = ((index * 3 + slot) % shape.used + 1) * shape.candidates / shape.used - 1;
            let balancer = account.balancer(&format!("candidate-{group:04}"));
            balancer.register(&machine.id, 30080);
            if shape.attached {
                (balancer.port, balancer.delay) = (30080, seconds(60));
                attached.insert(balancer.name.clone());
            }
        }
    }
    account.groups.get_mut(GROUP).unwrap().attached.extend(attached);
}

/// Waits until the fleet's first survey is whole.
pub async fn surveyed(world: &World) {
    let sheet = async || {
        world
            .request("GET", "/api/v1/namespaces/{ns}/configmaps/lastcall-survey", json!(null))
            .await
            .unwrap_or_default()
    };
    let groups = world.aws.account().balancers.len();
    for _ in 0..groups * 2 + 600 {
        if sheet().await["data"]["load-balancers"].as_str().is_some_and(|text| text.contains("\"whole\":true")) {
            return;
        }
        tokio::time::sleep(millis(250)).await;
    }
    panic!("the first survey did not end");
}

/// Scales in some of a fleet at once, and waits until their hooks are completed.
pub async fn scale_in(world: &World, shape: Shape) -> Departure {
    let machines = world.machines(shape.nodes).await;
    if shape.surveyed {
        make_groups(world, &machines, shape);
    }
    let agents = world.agents(&machines, &[]).await;
    for agent in &agents {
        agent.says("start-up checks are done").await;
    }
    surveyed(world).await;
    if !shape.surveyed {
        // The first survey was of an empty account, so it knows of no group.
        make_groups(world, &machines, shape);
    }
    // The account's buckets fill again in 4 s.
    until("the account is at rest", async || {
        world.aws.calls("elasticloadbalancing").last().is_none_or(|call| call.at.elapsed() > millis(4000))
    })
    .await;

    let (began, leaving) = (Instant::now(), &machines[..shape.leaving]);
    leaving.iter().for_each(|machine| world.aws.account().scale_in(&machine.id));
    let mut completed = began;
    for machine in leaving {
        completed = completed.max(world.completed(machine).await);
    }
    let mut deregistered = began;
    for balancer in world.aws.account().balancers.values() {
        for target in &balancer.targets {
            let is_leaving = leaving.iter().any(|machine| machine.id == target.id);
            assert_eq!(target.deregistered.is_some(), is_leaving, "{} in {}", target.id, balancer.name);
            deregistered = deregistered.max(target.deregistered.unwrap_or(began));
        }
    }
    let calls: Vec<_> = world.aws.calls("elasticloadbalancing").into_iter().filter(|call| call.at >= began).collect();
    let throttled = calls.iter().filter(|call| call.error == Some("ThrottlingException")).count();
    Departure {
        deregistered: deregistered - began,
        completed: completed - began,
        calls: calls.len(),
        throttled,
        agents,
    }
}

/// Sends `owners` agents a notice each, behind a heap of strangers' notices and with IMDS silent.
/// Returns how long each took to be heard by its owner.
pub async fn relay(world: &World, agents: usize, foreign: usize, owners: usize) -> Vec<Duration> {
    let machines = world.machines(agents).await;
    machines.iter().for_each(|machine| world.aws.account().instance(&machine.id).imds_silent = true);
    let agents = world.agents(&machines, &["--queue-url", &world.aws.queue_url()]).await;
    for agent in &agents {
        agent.says("start-up is over").await;
    }
    let warning = |id: &str| {
        event("EC2 Spot Instance Interruption Warning", json!({"instance-id": id, "instance-action": "terminate"}))
    };
    (0..foreign).for_each(|index| world.aws.account().queue.send(warning(&format!("i-f{index:016x}"))));
    let sent = Instant::now();
    machines[..owners].iter().for_each(|machine| world.aws.account().queue.send(warning(&machine.id)));

    let (mut heard, mut times) = (BTreeSet::new(), Vec::new());
    eventually("every owner has heard", async || {
        let news =
            (0..owners).filter(|index| !agents[*index].lines("NoticeReceived").is_empty() && heard.insert(*index));
        times.extend(news.map(|_| sent.elapsed()));
        (times.len() == owners).then_some(())
    })
    .await;
    until("the queue is empty", async || world.aws.account().queue.messages.is_empty()).await;
    times
}
