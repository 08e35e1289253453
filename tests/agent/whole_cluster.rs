//! Scenarios that read or change the whole cluster, and so take turns on a control plane of their own.

use std::collections::BTreeSet;

use crate::on_call::{habits, monitoring};
use crate::support::*;
use crate::trust;

#[tokio::test]
async fn scenarios_that_take_turns_on_one_control_plane() {
    at_once();
    let first = alone().await;
    let plane = first.plane.clone();
    let next = async || {
        let world = World::new(plane.clone(), binary().as_ref()).await;
        world.request("DELETE", "/api/v1/nodes", Value::Null).await.unwrap();
        world
    };
    habits::a_command_finds_the_agents_and_their_settings_through_any_context_also_as_a_plugin(first).await;
    check_and_plan_name_what_other_drainers_would_still_drop(&next().await).await;
    undrain_all_leaves_nothing_behind(&next().await).await;
    trust::the_iam_policy_covers_this_cluster_and_no_other_and_a_later_group_is_named(next().await).await;
    monitoring::every_panel_of_the_dashboard_shows_a_drain_and_its_harm_fires_an_alert(next().await).await;
}

async fn check_and_plan_name_what_other_drainers_would_still_drop(world: &World) {
    let node = world.machine("a").await;
    let kept =
        App::daemon_set("ebs-csi-node", 1).annotate("cluster-autoscaler.kubernetes.io/enable-ds-eviction", "false");
    let handler = App::daemon_set("handler", 1).container(json!({"image": "aws-node-termination-handler:v1"}));
    let guarded = App::deployment("guarded", 1).budget(json!({"minAvailable": 1}));
    world
        .deploy([
            App::deployment("cluster-autoscaler", 1),
            App::deployment("karpenter", 1),
            App::daemon_set("kube-proxy", 1),
            kept.pod_spec(json!({"tolerations": [{"operator": "Exists"}]})),
            handler,
            App::deployment("bare", 1),
            guarded,
        ])
        .await;

    let check =
        world.lastcall(&["check", "--remote", "--node-name", &node.node, "-o", "json"]).await.json()["findings"]
            .to_string();
    let plan = world.lastcall(&["plan", &node.node, "-o", "json"]).await.json()["risks"].to_string();
    for said in [check, plan] {
        assert!(
            [
                "/handler",
                "/kube-proxy",
                "enable-ds-eviction",
                "tolerate karpenter.sh/disrupted",
                "/bare",
                "PodDisruptionBudget"
            ]
            .iter()
            .all(|text| said.contains(text)),
            "{said}"
        );
        assert!(!said.contains("/ebs-csi-node") && !said.contains("/guarded"), "{said}");
    }
}

async fn undrain_all_leaves_nothing_behind(world: &World) {
    let machines = world.machines(3).await;
    world.add(
        machines.iter().fold(Balancer::application("web", 60), |balancer, machine| balancer.with(&machine.id, 30080)),
    );
    world.deploy([App::deployment("web", 2).max_surge(2).on(&machines[..2])]).await;
    world.patch_node(&machines[2], json!({"spec": {"unschedulable": true}})).await;
    let mut agents = world.agents(&machines, &[]).await;
    world.patch("/apis/apps/v1/namespaces/{ns}/deployments/web", json!({"spec": {"minReadySeconds": 500}})).await;
    for machine in &machines[..2] {
        world.request_drain(machine).await;
    }
    until("both have begun", async || {
        world.balancer("web").healthy().len() == 1 && world.pods("web").iter().any(|pod| pod.released.is_some())
    })
    .await;
    agents[0].stop("KILL").await;

    let run = world.lastcall(&["undrain", "--all", "-o", "json"]).await;
    assert_eq!((run.code, run.json()["nodes"].as_array().unwrap().len()), (0, 2), "{run:?}");
    world.back_in_service(&machines[0]).await;
    world.back_in_service(&machines[1]).await;
    world.settled("web", 2).await;
    assert!(world.balancer("web").healthy().len() == 3 && world.is_cordoned(&machines[2]).await);
}

#[tokio::test]
async fn the_admission_policy_allows_and_denies_each_case() {
    heavy().await;
    let world = World::new(ControlPlane::api_server_only(), binary().as_ref()).await;
    let own = Machine { node: "own".into(), id: "i-0a".into() };
    for node in ["own", "other"] {
        world.join(&Machine { node: node.into(), id: format!("i-{node}") }).await;
        let metadata = json!({"name": format!("{node}-pod"), "namespace": "default", "labels": {"app": "web", "pod-template-hash": "abc"}});
        world.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"nodeName": node, "containers": [{"name": "app", "image": "app"}]}})).await;
    }
    let agents = [
        world.client_with(&world.token(&own).await).await,
        world.client_with(&world.plane.token_of("lastcall:node:own")).await,
    ];
    let cases: Vec<Value> = serde_json::from_str(include_str!("policy_cases.json")).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let values = |case: &Value| case["values"].as_array().unwrap().iter().map(text).collect::<Vec<_>>();

    for set in cases.iter().map(values).collect::<BTreeSet<_>>() {
        world.plane.install_chart(&set.iter().map(String::as_str).collect::<Vec<_>>());
        let wrong_cases = async || {
            let mut wrong = Vec::new();
            for (case, agent) in cases
                .iter()
                .filter(|case| values(case) == set)
                .flat_map(|case| agents.iter().map(move |agent| (case, agent)))
            {
                for step in case["setup"].as_array().into_iter().flatten() {
                    world.patch(&text(&step["path"]), step["body"].clone()).await;
                }
                let answer = sandbox::request(
                    agent,
                    &text(&case["method"]),
                    &(text(&case["path"]) + "?dryRun=All"),
                    case["body"].clone(),
                )
                .await;
                let is_denied =
                    answer.as_ref().is_err_and(|error| error.to_string().contains("ValidatingAdmissionPolicy"));
                if if case["allowed"] == true { answer.is_err() } else { !is_denied } {
                    wrong.push(format!("{}: {:?}", case["name"], answer.err()));
                }
            }
            wrong
        };
        // The API server takes a moment to load a policy.
        let began = Instant::now();
        while let wrong @ [_, ..] = &wrong_cases().await[..] {
            assert!(began.elapsed() < seconds(60), "with {set:?}: {wrong:?}");
            sleep(millis(500)).await;
        }
        world
            .kubectl(&["delete", "validatingadmissionpolicybinding", "lastcall-evictions", "--ignore-not-found"])
            .await;
    }
}
