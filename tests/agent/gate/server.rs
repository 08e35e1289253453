//! The gate's certificate, its rights, and what it makes of requests that are no reviews.

use k8s_openapi::ByteString;
use serde::Deserialize;

use super::*;

const HOST: &str = "lastcall-gate.lastcall.svc";

/// Calls a replica as the API server would now: trusting only the webhook's `caBundle`.
async fn call(world: &World, port: u16, path: Option<&str>, body: Option<String>) -> Option<(u16, String)> {
    let client = &world.get(WEBHOOK).await["webhooks"][0]["clientConfig"];
    let roots = reqwest::Certificate::from_pem_bundle(&ByteString::deserialize(&client["caBundle"]).ok()?.0).unwrap();
    let http = reqwest::Client::builder().no_proxy().tls_certs_only(roots).resolve(HOST, ([127, 0, 0, 1], port).into());
    let (http, path) = (http.build().unwrap(), path.or(client["service"]["path"].as_str())?);
    let url = format!("https://{HOST}:{port}{path}");
    let response = body.map_or(http.get(&url), |body| http.post(&url).body(body)).send().await.ok()?;
    Some((response.status().as_u16(), response.text().await.unwrap()))
}

fn review(namespace: &str, name: &str) -> String {
    let request = json!({"uid": "1", "namespace": namespace, "name": name, "subResource": "eviction", "object": {}});
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}).to_string()
}

#[tokio::test]
async fn replicas_agree_on_a_certificate_and_take_only_the_api_servers_reviews() {
    let (world, _turn) = take_turn().await;
    let ports = [world.install_webhook().await, sandbox::free_port()];
    let mut gates = tokio::join!(world.start_gate(ports[0]), world.start_gate(ports[1]));
    let both_work = async || {
        for port in ports {
            let works =
                async || call(&world, port, None, Some(review("none", "none"))).await.is_some_and(|it| it.0 == 200);
            until("a replica is trusted, and knows the path", works).await;
        }
        until("the API server reaches the gate", async || world.reaches_gate().await).await;
    };
    both_work().await;

    let before = world.get(WEBHOOK).await["webhooks"].clone();
    world.plane.apply(vec![World::webhook_configuration(ports[0])]);
    assert_eq!(world.get(WEBHOOK).await["webhooks"], before, "an upgrade undid the gate's work");
    world.request("DELETE", WEBHOOK, Value::Null).await.unwrap();
    world.plane.apply(vec![World::webhook_configuration(ports[0])]);
    both_work().await;
    let before = world.get(WEBHOOK).await["webhooks"].clone();
    world.patch(SECRET, json!({"stringData": {"tls.crt": "junk"}})).await;
    until("a new certificate is trusted", async || world.get(WEBHOOK).await["webhooks"] != before).await;
    both_work().await;

    let node = world.machine("a").await;
    world.deploy([App::deployment("web", 1)]).await;
    let _agent = world.agent(&node, &[]).await;
    world.waits_for(&node, "Watching").await;
    cordon(&world, &node, true).await;
    let (pod, port) = (pod_of(&world, "web"), ports[0]);
    let forged = review(&world.name, &pod);
    for (path, body, status, text) in [
        (Some("/"), forged.clone(), 404, "own path"),
        (Some("/00000000000000000000000000000000"), forged.clone(), 404, "own path"),
        (None, "{".to_owned(), 400, "not an AdmissionReview"),
        (None, "[".repeat(100_000), 400, "not an AdmissionReview"),
        (None, forged.replace("eviction", "status"), 400, "subResource"),
        (None, review(&world.name, "../secrets"), 400, "not a Kubernetes name"),
        (None, " ".repeat(256 * 1024 + 1), 413, "262144 bytes"),
    ] {
        let answer = call(&world, port, path, Some(body)).await.unwrap();
        assert!(answer.0 == status && answer.1.contains(text), "{answer:?}");
    }
    let metrics = async || call(&world, port, Some("/metrics"), None).await.unwrap().1;
    assert!(!metrics().await.contains("Held"));
    assert_eq!(world.evict(&pod).await, Evicted::HeldByGate);
    assert!(metrics().await.contains("lastcall_gate_reviews_total{outcome=\"Held\"} 1"));
    until("the gate knows that it is reached", async || metrics().await.contains("lastcall_gate_reached 1")).await;
    assert!(gates.1.stop("TERM").await.success());

    let as_gate = world.client_with(&world.gate_token().await).await;
    let pod = format!("/api/v1/namespaces/{}/pods/{pod}", world.name);
    let webhook = |change: Value| {
        let mut webhook = change;
        webhook["name"] = before[0]["name"].clone();
        json!({"webhooks": [webhook]})
    };
    let mut second = before[0].clone();
    second["name"] = json!("second.lastcall.example");
    let secrets = "/api/v1/namespaces/lastcall/secrets";
    let token = json!({"name": "lastcall-gate", "annotations": {"kubernetes.io/service-account.name": "lastcall"}});
    for (method, path, body) in [
        ("PATCH", &*pod, json!({"metadata": {"labels": {"app": "other"}}})),
        ("PATCH", &pod, json!({"metadata": {"annotations": {"lastcall/surge": "false"}}})),
        ("PATCH", &pod, json!({"spec": {"containers": [{"name": "app", "image": "other"}]}})),
        ("PATCH", WEBHOOK, webhook(json!({"failurePolicy": "Fail"}))),
        ("PATCH", WEBHOOK, webhook(json!({"clientConfig": {"service": {"name": "other"}}}))),
        ("PATCH", WEBHOOK, json!({"webhooks": [second]})),
        ("POST", secrets, json!({"metadata": {"name": "other"}})),
        ("POST", secrets, json!({"metadata": token, "type": "kubernetes.io/service-account-token"})),
    ] {
        let answer = sandbox::request(&as_gate, method, &format!("{path}?dryRun=All"), body.clone()).await;
        assert!(format!("{answer:?}").contains("ValidatingAdmissionPolicy 'lastcall-gate'"), "{body}: {answer:?}");
    }
}
