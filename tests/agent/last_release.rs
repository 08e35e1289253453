//! Beside, from and back to the last release. `.ci/released` builds it, and prints the folder for `RELEASED`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use sandbox::fleet::{self, Shape};
use sandbox::tools;
use tokio::process::Command;

use crate::support::*;

fn of_release(name: &str) -> PathBuf {
    PathBuf::from(std::env::var("RELEASED").unwrap()).join(name)
}

#[tokio::test]
#[ignore = "needs RELEASED"]
async fn its_agents_drain_beside_new_ones() {
    let mut world = alone().await;
    let machines = world.machines(7).await;
    fleet::make_groups(&world, &machines, Shape { candidates: 30, others: 0, used: 3, ..Shape::TWENTY });
    let _new = world.agents(&machines[..3], &[]).await;
    world.binary = of_release("lastcall");
    let _old = world.agents(&machines[3..], &[]).await;
    machines[..6].iter().for_each(|machine| world.scale_in(machine));
    for machine in &machines[..6] {
        let completed = world.completed(machine).await;
        for group in ["candidate-0009", "candidate-0019", "candidate-0029"].map(|name| world.balancer(name)) {
            assert!(completed >= group.deregistered(&machine.id).unwrap() + group.delay);
            assert!(group.is_registered(&machines[6].id, 30080));
        }
    }
}

/// A drain that has cordoned and labelled its node, deregistered it and detached its pods, and that waits for room.
struct MidDrain {
    world: World,
    node: Machine,
    agent: Agent,
}

impl MidDrain {
    async fn begin(plane: &Arc<ControlPlane>, binary: PathBuf) -> Self {
        let world = World::new(plane.clone(), &binary).await;
        let node = world.machine("a").await;
        world.add(Balancer::application("web", 5).with(&node.id, 30080));
        world.deploy([App::deployment("web", 2).max_surge(2).service(json!({}))]).await;
        let agent = world.agent(&node, &["--namespace=lastcall"]).await;
        world.request_drain(&node).await;
        until("there is one of everything to undo", async || {
            let detached = world.pods("web").iter().filter(|pod| pod.released.is_some()).count();
            detached == 2 && !world.balancer("web").is_registered(&node.id, 30080)
        })
        .await;
        Self { world, node, agent }
    }

    async fn restart(&mut self, binary: PathBuf) {
        self.agent.stop("TERM").await;
        self.world.binary = binary;
        self.agent = self.world.agent(&self.node, &["--namespace=lastcall"]).await;
    }

    async fn finish(&self) {
        self.world.machine("new").await;
        self.world.drained(&self.node).await;
        assert!(self.world.pods_on(&self.node, "web").iter().all(|pod| pod.evicted));
        assert!(!self.world.balancer("web").holds(&self.node.id));
    }

    async fn withdraw(&self) {
        let Self { world, node, .. } = self;
        world.withdraw_drain(node).await;
        world.back_in_service(node).await;
        world.settled("web", 2).await;
        assert!(world.balancer("web").is_registered(&node.id, 30080));
        assert_eq!(world.extremes("web").fewest_ready, 2);
        let labels = world.node(node).await["metadata"]["labels"].take();
        let ours = labels.as_object().unwrap().keys().filter(|name| name.starts_with("lastcall/"));
        assert_eq!(Vec::from_iter(ours), ["lastcall/instance-id"]);
    }
}

#[tokio::test]
#[ignore = "needs RELEASED"]
async fn a_drain_is_finished_or_withdrawn_after_an_upgrade_and_after_a_rollback() {
    let plane = ControlPlane::without_chart();
    let helm = |arguments: &[&str]| {
        let mut helm = std::process::Command::new(tools::kubernetes("helm"));
        helm.env_clear().env("HOME", &plane.folder).env("KUBECONFIG", plane.admin_kubeconfig());
        tools::run(helm.args(arguments).arg("--namespace=lastcall"))
    };
    let webhooks = || tools::run(plane.kubectl().args(["get", "validatingwebhookconfigurations", "--output=name"]));
    let (old_chart, chart) = (of_release("daemonset/chart"), tools::checkout().join("daemonset/chart"));
    helm(&["install", "lastcall", old_chart.to_str().unwrap(), "--create-namespace"]);

    let upgrade = ["upgrade", "lastcall", chart.to_str().unwrap(), "--reset-then-reuse-values"];
    let (old, new) = (of_release("lastcall"), PathBuf::from(binary()));
    for is_withdrawn in [false, true] {
        for (from, to, change) in [(&old, &new, &upgrade[..]), (&new, &old, &["rollback", "lastcall", "1"])] {
            // Each drain has an AWS account of its own, so what the last one's agent shared is of no use to it.
            let shared = ["delete", "leases,configmaps", "--all", "--namespace=lastcall"];
            tools::run(plane.kubectl().args(shared));
            let mut drain = MidDrain::begin(&plane, from.clone()).await;
            helm(change);
            assert_eq!(webhooks().contains("lastcall"), change == upgrade);
            drain.restart(to.clone()).await;
            if !is_withdrawn {
                drain.finish().await;
            }
            drain.withdraw().await;
            drain.agent.stop("TERM").await;
        }
    }

    helm(&upgrade);
    helm(&["uninstall", "lastcall"]);
    assert_eq!(webhooks(), "");
}

#[tokio::test]
#[ignore = "needs RELEASED"]
async fn every_flag_variable_value_and_annotation_that_it_showed_is_still_there() {
    fn names(text: &str, start: &str) -> BTreeSet<String> {
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"-_/".contains(letter));
        words.filter(|word| word.starts_with(start) && word.len() > start.len()).map(str::to_owned).collect()
    }
    let assert_kept = |old: &str, new: &str, start: &str| {
        assert!(!names(old, start).is_empty(), "no {start} in {old}");
        assert_eq!(&names(old, start) - &names(new, start), BTreeSet::new());
    };
    for command in ["run", "check", "plan", "drain", "undrain", "status", "consul prune", "completions"] {
        let help = async |binary: PathBuf| {
            Run::of(Command::new(binary).env_clear().args(command.split(' ')).arg("--help")).await
        };
        let (old, new) = (help(of_release("lastcall")).await.stdout, help(binary().into()).await.stdout);
        assert_kept(&old, &new, "--");
        if command == "run" {
            assert_kept(&old, &new, "LASTCALL_");
        }
    }
    let docs = |root: PathBuf| {
        let pages = std::fs::read_dir(root.join("docs")).unwrap().map(|page| page.unwrap().path());
        pages.map(|page| std::fs::read_to_string(page).unwrap()).collect::<String>()
    };
    let new = docs(tools::checkout()) + include_str!("../../CHANGELOG.md");
    ["lastcall/", "lastcall_"].iter().for_each(|start| assert_kept(&docs(of_release("")), &new, start));

    let mut helm = std::process::Command::new(tools::kubernetes("helm"));
    helm.env_clear().arg("template").arg(tools::checkout().join("daemonset/chart"));
    tools::run(helm.arg("--values").arg(of_release("daemonset/chart/values.yaml")));
}
