//! Contexts, namespaces, the agents' settings, the kubectl plugin, and mistakes.

use super::*;

/// No other namespace of the cluster may have had agents.
pub async fn a_command_finds_the_agents_and_their_settings_through_any_context_also_as_a_plugin(world: World) {
    let node = world.machine("a").await;
    world.deploy([App::stateful_set("store", 4)]).await;
    let _agent = started_agent(&world, &node, &["--min-available=75%"]).await;

    let (folder, command) = (tempfile::tempdir().unwrap(), world.command(None).await);
    let file = folder.path().join("config");
    edit_kubeconfig(&command, |config| {
        config["contexts"][0]["context"]["namespace"] = json!("default");
        config["current-context"] = json!("elsewhere");
        std::fs::write(&file, config.to_string()).unwrap();
    });
    std::os::unix::fs::symlink(binary(), folder.path().join("kubectl-lastcall")).unwrap();
    let kubectl = async |context: &str, arguments: &[&str]| {
        let mut kubectl = tokio::process::Command::from(world.plane.kubectl());
        kubectl.envs(command.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))));
        kubectl.env_remove("KUBECONFIG").env_remove("LASTCALL_NAMESPACE").env("PATH", folder.path());
        Run::of(kubectl.arg("lastcall").args(arguments).arg("--kubeconfig").arg(&file).args(["--context", context]))
            .await
    };

    let plan = kubectl("sandbox", &["plan", &node.node]).await.stdout;
    assert!(plan.contains("3 of 4 stay ready") && plan.contains("--min-available \"75%\""), "{plan}");
    assert!(kubectl("sandbox", &["plan", &node.node, "--min-available=1"]).await.stdout.contains("1 of 4 stay ready"));
    for arguments in [["pause"].as_slice(), &["status"], &["history"], &["undrain", "--all"]] {
        let run = kubectl("sandbox", &[arguments, &["-o", "json"]].concat()).await;
        assert!(run.code == 0 && run.json().is_object(), "{run:?}");
    }
    world.get("/api/v1/namespaces/{ns}/configmaps/lastcall-pause").await;
    assert_eq!(kubectl("sandbox", &["resume", "--all"]).await.stdout, "Nothing is paused.\n");
    assert!(kubectl("sandbox", &["status", "--help"]).await.stdout.contains("Usage: kubectl lastcall status"));

    for (context, arguments, named) in [
        ("sandbx", ["status"].as_slice(), "no context \"sandbx\"; it has sandbox"),
        ("", &["pause"], "no context \"\""),
        ("sandbox", &["status", "nowhere"], "no Node nowhere"),
        ("sandbox", &["history", "nowhere"], "no Node nowhere"),
        ("sandbox", &["pause", &node.node, "nowhere"], "no Node nowhere"),
        ("sandbox", &["pause", "-n", "default"], "namespace default has no lastcall agents"),
        ("sandbox", &["drain", &node.node, "--deadline", "5 minuts"], "5 minuts"),
        ("sandbox", &["drain", &node.node, "--deadline", "-5m"], "-5m"),
    ] {
        let run = kubectl(context, arguments).await;
        assert!(run.code == 2 && run.stderr.contains(named), "{arguments:?}: {run:?}");
    }
    assert!(!world.node(&node).await["metadata"].to_string().contains("lastcall/paused"));
}

#[tokio::test]
async fn a_failed_check_clears_once_its_fault_is_fixed() {
    early().await;
    let (mut world, node) = one_node().await;
    world.withhold("pods/eviction").await;
    let agent = started_agent(&world, &node, &["--recheck-interval=2s"]).await;
    until("the check has run again", async || agent.lines("start-up checks are done").len() > 1).await;
    assert!(
        agent.get("/metrics").await.1.contains("lastcall_checks_failed 1") && agent.lines("CheckFailed").len() == 1
    );
    world.restore_rights().await;
    until("it clears", async || agent.get("/metrics").await.1.contains("lastcall_checks_failed 0")).await;
}
