//! The chart's alerts and dashboard, on a real Prometheus that scrapes a real agent and gate.

use super::*;

/// Its webhook holds for the whole cluster.
pub async fn every_panel_of_the_dashboard_shows_a_drain_and_its_harm_fires_an_alert(world: World) {
    let (node, port) = (world.machine("a").await, world.install_webhook().await);
    let _gate = world.gate(port).await;
    world.deploy([App::pod("bare"), immovable("guarded")]).await;
    let agent = started_agent(&world, &node, &[]).await;

    let chart = ControlPlane::chart(&["dashboard.enabled=true"]);
    let dashboard = chart.iter().find(|object| object["metadata"]["labels"]["grafana_dashboard"] == "1").unwrap();
    let dashboard: Value = serde_json::from_str(dashboard["data"]["lastcall.json"].as_str().unwrap()).unwrap();
    let agent_target = json!({"targets": [agent.says("starting").await["listen"]], "labels": {"node": node.node}});
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [sandbox::tools::checkout().join("daemonset/alerts.yaml")],
        "scrape_configs": [
            {"job_name": "lastcall", "static_configs": [agent_target]},
            {
                "job_name": "lastcall-gate",
                "scheme": "https",
                "tls_config": {"insecure_skip_verify": true},
                "static_configs": [{"targets": [format!("127.0.0.1:{port}")]}],
            },
        ],
    });
    let (folder, address) = (tempfile::tempdir().unwrap(), format!("127.0.0.1:{}", sandbox::free_port()));
    std::fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
    let mut prometheus = tokio::process::Command::new(sandbox::tools::prometheus());
    prometheus.env_clear().current_dir(&folder).arg(format!("--web.listen-address={address}")).stderr(Stdio::null());
    let _prometheus = prometheus.kill_on_drop(true).spawn().unwrap();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let query = async |expression: &str| {
        let expression = expression.replace("$__range", "1h").replace("$__rate_interval", "1m");
        let url = reqwest::Url::parse_with_params(&format!("http://{address}/api/v1/query"), [("query", expression)]);
        let answer: Value = client.get(url.unwrap()).send().await.ok()?.json().await.ok()?;
        assert_eq!(answer["status"], "success", "{answer}");
        answer["data"]["result"].as_array().cloned()
    };

    world.request_drain(&node).await;
    world.emptied(&node, "bare").await;
    world.waits_for(&node, "PodDisruptionBudget guarded-0").await;
    world.lastcall(&["pause", &node.node]).await;
    for panel in dashboard["panels"].as_array().unwrap() {
        until(&format!("the panel {} has a value above zero", panel["title"]), async || {
            world.evict("gone").await;
            let series = query(panel["targets"][0]["expr"].as_str().unwrap()).await.unwrap_or_default();
            series.iter().any(|one| one["value"][1].as_str().unwrap().parse::<f64>().unwrap() > 0.0)
        })
        .await;
    }
    for (alert, state) in [("LastcallAppDown", "firing"), ("LastcallPaused", "pending")] {
        let active = format!("ALERTS{{alertname=\"{alert}\", alertstate=\"{state}\"}}");
        until(&format!("{alert} is {state}"), async || query(&active).await.is_some_and(|all| all.len() == 1)).await;
    }
    assert_eq!(query("ALERTS{alertstate=\"firing\", alertname!=\"LastcallAppDown\"}").await, Some(Vec::new()));
}
