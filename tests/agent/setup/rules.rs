//! The rules of `setup` and of the cluster-wide checks that need no account.

use std::collections::BTreeMap;

use lastcall::check::Level;
use lastcall::check::agents::{judge_agents, judge_reports};
use lastcall::check::apps::covering_nodes;
use lastcall::check::hooks::judge_groups;
use lastcall::config::Config;
use lastcall::config::cli::Settings;
use lastcall::inventory::Nodes;
use lastcall::model::coverage::{AgentPlacement, ClusterGroup, Distribution, GroupsWithNodes, NoAgent, NodeSummary};
use lastcall::model::iam::IamPolicy;
use lastcall::model::resources::{Change, ExistingPolicy, ResourceNames, Transition, event_patterns};
use lastcall::model::time::Time;
use lastcall::model::{GroupFacts, Hook, Hooks, Labels, Placement, Selector, Taint};
use lastcall::setup::next_steps::Cluster;
use lastcall::setup::{Existing, Wanted, install};

use super::assert_has;
use crate::support::{Value, json, seconds};

fn names(cluster: &str) -> ResourceNames {
    ResourceNames { cluster: cluster.into(), partition: "aws".into(), region: "eu-west-1".into(), account: "1".into() }
}

fn map(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

fn changes(group: ClusterGroup, hooks: Hooks, old_versions: usize) -> Vec<Change> {
    let policy = Config::read(&Default::default(), &Default::default(), |_| None).ok().unwrap().policy;
    let wanted = Wanted {
        names: &names("a"),
        policy: &policy,
        queue: false,
        launch_hooks: false,
        iam_document: json!(old_versions),
    };
    let old_versions = (1..=old_versions).map(|number| format!("v{number}")).collect();
    let policy =
        Some(ExistingPolicy { tags: names("a").tags(), document: json!(0), old_versions, holders: Vec::new() });
    install(&wanted, &Existing { policy, ..Existing::default() }, &[(group, hooks)]).unwrap().changes
}

#[test]
fn the_rules_patterns_are_those_that_terraform_and_cloudformation_use() {
    let shipped: Value = serde_json::from_str(include_str!("../../../daemonset/event-rules.json")).unwrap();
    assert_eq!(shipped, Value::from_iter(event_patterns()));
}

#[test]
fn names_fit_aws_and_differ_between_clusters() {
    let long = "a".repeat(100);
    let clusters = ["a.b", "a-b", "a_b", &long[..40], &long[..41], &long].map(names);
    for (index, one) in clusters.iter().enumerate() {
        assert!(one.rule("interruption").len() <= 64 && !one.hook(Transition::Launch).contains('.'));
        assert!(clusters[..index].iter().all(|other| other.queue() != one.queue()));
    }
}

#[test]
fn its_own_hook_goes_only_where_no_agent_will_ever_run() {
    let heartbeat = seconds(300);
    let hook = |name: &str| Hook {
        name: name.into(),
        heartbeat,
        global_timeout: heartbeat,
        target_arn: None,
        abandons: false,
    };
    let launch = vec![hook("lastcall-launch-setup-a"), hook("lastcall-launch")];
    let hooks = Hooks { termination: vec![hook("lastcall-setup-a")], launch };
    let deleted = |no_agent, has_warm_pool| {
        let facts = GroupFacts { has_warm_pool, ..GroupFacts::default() };
        let made = changes(ClusterGroup { facts, is_control_plane: false, no_agent }, hooks.clone(), 0);
        made.iter().filter(|change| matches!(change, Change::DeleteHook { .. })).count()
    };
    let cases = [(None, false), (None, true), (Some(NoAgent::NotJoined), false), (Some(NoAgent::NotSelected), false)];
    assert_eq!(cases.map(|(no_agent, is_warm)| deleted(no_agent, is_warm)), [0, 1, 0, 2]);
}

#[test]
fn a_retaining_group_gets_abandon_and_a_full_policy_loses_its_oldest_version() {
    let facts = GroupFacts { retains: true, ..GroupFacts::default() };
    let made = changes(ClusterGroup { facts, is_control_plane: false, no_agent: None }, Hooks::default(), 4);
    use Change::*;
    assert!(
        matches!(&made[..], [DeletePolicyVersion { version, .. }, AddPolicyVersion { .. }, PutHook { result: "ABANDON", .. }] if version == "v1"),
        "{made:?}"
    );
}

#[test]
fn the_daemon_sets_placement_decides_where_an_agent_runs() {
    let node_selectors = vec![Selector::equal(map(&[("pool", "web")]))];
    let placement = AgentPlacement { daemon_set: Some(Placement { node_selectors, ..Placement::default() }) };
    let includes = |pool: &str, key: &str| {
        placement.includes(
            &map(&[("pool", pool)]),
            &[Taint { key: key.into(), effect: "NoSchedule".into(), ..Taint::default() }],
        )
    };
    let cordon = "node.kubernetes.io/unschedulable";
    assert_eq!([includes("web", cordon), includes("web", "gpu"), includes("batch", cordon)], [true, false, false]);

    let verdict = |tag: (&str, &str)| {
        let group = GroupFacts { tags: map(&[("KubernetesCluster", "a"), tag]), ..GroupFacts::default() };
        GroupsWithNodes::new(vec![group], &[]).of_cluster(&["a".into()].into(), &placement)[0].no_agent
    };
    let taint = "k8s.io/cluster-autoscaler/node-template/taint/gpu";
    let pool = "k8s.io/cluster-autoscaler/node-template/label/pool";
    assert_eq!(
        [
            (pool, "web"),
            (pool, "batch"),
            ("lastcall/skip", "False"),
            ("k8s.io/role/bastion", "1"),
            (taint, "true:NoSchedule")
        ]
        .map(verdict),
        [None, Some(NoAgent::NotSelected), None, Some(NoAgent::Bastion), Some(NoAgent::NotSelected)]
    );
}

#[test]
fn a_node_without_an_agent_fails_the_check_once_it_has_had_time_to_start_one() {
    let now = Time::now();
    let node = |name: &str, age: u64| NodeSummary {
        name: name.into(),
        ready_since: Some(now - seconds(age)),
        is_meant_to_have_agent: true,
        has_run_agent: true,
        ..NodeSummary::default()
    };
    let level = |age: u64, pod: Option<bool>| {
        let placement = AgentPlacement { daemon_set: Some(Placement::default()) };
        let pods = [("a".into(), true)].into_iter().chain(pod.map(|is_ready| ("b".into(), is_ready))).collect();
        judge_agents(&Nodes { placement, all: vec![node("a", 900), node("b", age)] }, &pods, Level::Failed, now)[0]
            .level
    };
    let levels = [level(900, Some(true)), level(10, None), level(900, None), level(900, Some(false))];
    assert_eq!(levels, [Level::Ok, Level::Warning, Level::Failed, Level::Failed]);
}

#[test]
fn what_the_agents_found_of_their_rights_is_shown_until_it_is_out_of_date() {
    let now = Time::now();
    let levels = |age: u64| {
        let findings = [json!({"check": "IAM", "level": "failed", "message": "not allowed"})];
        let round = json!({"at": now - seconds(age), "by": "i-0a", "findings": findings}).to_string();
        judge_reports(&[("checks.a".into(), round)].into(), now).unwrap()[0].level
    };
    assert_eq!([levels(60), levels(3600)], [Level::Failed, Level::Ok]);
    assert_eq!(judge_reports(&BTreeMap::new(), now), None);
}

#[test]
fn every_app_is_met_on_few_nodes() {
    let owners = [("a", "x"), ("b", "xy"), ("c", "y"), ("d", "z")];
    let owners = owners.map(|(node, owners)| (node.to_owned(), owners.chars().map(String::from).collect()));
    assert_eq!(covering_nodes(owners.into()), ["b", "d"]);
}

#[test]
fn each_kind_of_cluster_gets_its_own_way_to_attach_the_policy() {
    let how = |distribution, has_pod_identity_agent| {
        let names = &names("a");
        Cluster { names, distribution, namespace: "ops", has_pod_identity_agent, has_chart: false, has_agents: false }
            .attach_policy()
            .how
    };
    assert_has(
        &how(Distribution::Eks, false),
        &["eks-pod-identity-agent", "--namespace ops", "policy/lastcall-a-eu-west-1"],
    );
    assert!(!how(Distribution::Eks, true).contains("create addon"));
    assert_has(&how(Distribution::Other, false), &["attach-role-policy"]);
}

#[test]
fn a_queues_key_is_allowed_however_it_is_named() {
    let last = |key: &str| {
        let policy = IamPolicy { partition: "aws".into(), queue_key: Some(key.into()), ..IamPolicy::default() };
        policy.document()["Statement"].as_array().unwrap().last().unwrap().clone()
    };
    assert_eq!(last("1234")["Resource"], json!(["arn:aws:kms:*:*:key/1234"]));
    assert_eq!(last("arn:aws:kms:eu-west-1:1:key/1234")["Resource"], json!(["arn:aws:kms:eu-west-1:1:key/1234"]));
    assert_eq!(
        last("arn:aws:kms:eu-west-1:1:alias/a")["Condition"]["ForAnyValue:StringEquals"]["kms:ResourceAliases"],
        "alias/a"
    );
}

#[test]
fn under_another_pattern_setups_hook_is_still_ours_and_a_launch_hook_that_nothing_completes_is_found() {
    let (lifecycle_hook, queue_url) = (Some("nth-*".into()), Some("https://sqs.example/1/ours".into()));
    let settings = Settings { lifecycle_hook, queue_url, ..Settings::default() };
    let policy = Config::read(&settings, &Default::default(), |_| None).ok().unwrap().policy;
    let levels = |queue: &str| {
        let (heartbeat, target_arn) = (seconds(300), Some(format!("arn:aws:sqs:eu-west-1:1:{queue}")));
        let launch =
            Hook { name: "nth-launch".into(), heartbeat, global_timeout: heartbeat, target_arn, abandons: false };
        let termination = vec![Hook { name: "lastcall-setup-a".into(), target_arn: None, ..launch.clone() }];
        let group = ClusterGroup { facts: GroupFacts::default(), is_control_plane: false, no_agent: None };
        judge_groups(&policy, &[(group, Hooks { termination, launch: vec![launch] })], Level::Failed)[0].level
    };
    assert_eq!([levels("anothers"), levels("ours")], [Level::Ok, Level::Failed]);
}
