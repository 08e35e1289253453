//! A machine whose clock is wrong, or is set in mid-drain.

use std::path::PathBuf;

use tokio::process::Command;

use crate::support::*;

/// Shifts the wall clock of a process by the seconds in a file.
const SHIM: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = ((int (*)(clockid_t, struct timespec *))dlsym(RTLD_NEXT, "clock_gettime"))(clock, time);
    FILE *file = clock == CLOCK_REALTIME ? fopen(getenv("SKEW_FILE"), "r") : NULL;
    long skew;
    if (file && fscanf(file, "%ld", &skew) == 1) time->tv_sec += skew;
    if (file) fclose(file);
    return result;
}
"#;

struct Skewed(tempfile::TempDir);

impl Skewed {
    /// The world then runs the dynamically linked binary, since a static one takes no shim.
    async fn new(world: &mut World, skew: i64) -> Self {
        let skewed = Self(tempfile::tempdir().unwrap());
        std::fs::write(skewed.file("shim.c"), SHIM).unwrap();
        let built =
            Run::of(Command::new("cc").current_dir(&skewed.0).args(["-shared", "-fPIC", "-o", "shim.so", "shim.c"]))
                .await;
        assert_eq!(built.code, 0, "{built:?}");
        world.binary = env!("CARGO_BIN_EXE_lastcall").into();
        skewed.set(skew);
        skewed
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn set(&self, skew: i64) {
        std::fs::write(self.file("next"), skew.to_string()).unwrap();
        std::fs::rename(self.file("next"), self.file("skew")).unwrap();
    }

    async fn command(&self, world: &World, node: &Machine, verb: &str) -> Command {
        let mut command = world.command(Some(node)).await;
        command.arg(verb).env("LD_PRELOAD", self.file("shim.so")).env("SKEW_FILE", self.file("skew"));
        command
    }

    async fn agent(&self, world: &World, node: &Machine) -> Agent {
        Agent::spawn(self.command(world, node, "run").await, &node.node).ready().await
    }
}

#[tokio::test]
async fn a_slow_clock_does_not_take_new_pods_for_ones_that_came_after_the_cordon() {
    early().await;
    let (mut world, node, _spare) = two_nodes().await;
    world.deploy([App::deployment("web", 2).on([&node])]).await;
    let skewed = Skewed::new(&mut world, -180).await;
    let check = Run::of(&mut skewed.command(&world, &node, "check").await).await.stdout;
    assert!(check.contains("this machine's clock is") && check.contains("slow"), "{check}");
    let _agent = skewed.agent(&world, &node).await;
    world.scale_in(&node);
    let completed = world.completed(&node).await;
    assert!(world.pods_on(&node, "web").iter().all(|pod| pod.told_to_stop.is_some_and(|at| at < completed)));
}

#[tokio::test]
async fn a_fast_clock_does_not_bring_a_spot_deadline_forward() {
    let (mut world, node) = one_node().await;
    world.deploy([immovable("guarded").grace(2)]).await;
    let skewed = Skewed::new(&mut world, 180).await;
    let _agent = skewed.agent(&world, &node).await;
    let deadline = world.aws.account().interrupt(&node.id, 20);
    world.emptied(&node, "guarded").await;
    assert!(first_stopped(&world, &node, "guarded") >= deadline - seconds(9));
}

#[tokio::test]
async fn setting_the_clock_cuts_no_wait_short() {
    let (mut world, node) = one_node().await;
    world.add(Balancer::new("network", BalancerKind::Network, 1).with(&node.id, 80));
    let skewed = Skewed::new(&mut world, 0).await;
    let mut command = skewed.command(&world, &node, "run").await;
    command.arg("--nlb-hold=12s");
    let _agent = Agent::spawn(command, &node.node).ready().await;
    world.scale_in(&node);
    let deregistered =
        eventually("it is deregistered", async || world.balancer("network").deregistered(&node.id)).await;
    world.waits_for(&node, "held until").await;
    skewed.set(240);
    assert!(world.completed(&node).await >= deregistered + seconds(12));
}
