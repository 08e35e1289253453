//! The instance metadata service, with tokens required. Each instance has its own base URL.

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use serde_json::json;

use super::{Aws, REGION, VPC};

const MAC: &str = "0a:00:00:00:00:01";

/// Counts the call, and never returns where the instance cannot be reached.
async fn arrive(aws: &Aws, id: &str) {
    let is_reachable = aws.account().instances.get_mut(id).is_some_and(|instance| {
        instance.imds_calls += 1;
        !instance.imds_unreachable
    });
    if !is_reachable {
        std::future::pending::<()>().await;
    }
}

pub async fn token(State(aws): State<Aws>, Path(id): Path<String>, headers: HeaderMap) -> Result<String, StatusCode> {
    arrive(&aws, &id).await;
    let lifetime =
        headers.get("x-aws-ec2-metadata-token-ttl-seconds").and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
    if headers.contains_key("x-forwarded-for") {
        return Err(StatusCode::FORBIDDEN);
    }
    lifetime.filter(|lifetime| (1..=21600).contains(lifetime)).ok_or(StatusCode::BAD_REQUEST)?;
    let token = format!("{:032x}", fastrand::u128(..));
    aws.account().instance(&id).imds_tokens.push(token.clone());
    Ok(token)
}

pub async fn read(
    State(aws): State<Aws>,
    Path((id, path)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<String, StatusCode> {
    arrive(&aws, &id).await;
    let mut account = aws.account();
    let instance = account.instance(&id);
    if !headers
        .get("x-aws-ec2-metadata-token")
        .is_some_and(|token| instance.imds_tokens.iter().any(|known| known == token))
    {
        return Err(StatusCode::UNAUTHORIZED);
    }
    if path == "dynamic/instance-identity/document" {
        return Ok(json!({"instanceId": id, "region": REGION, "privateIp": instance.address, "pendingTime": instance.pending_time}).to_string());
    }
    let path = path.strip_prefix("meta-data/").ok_or(StatusCode::NOT_FOUND)?;
    let fixed = match path {
        "instance-id" => Some(id.as_str()),
        "local-hostname" => Some(instance.hostname.as_str()),
        "mac" => Some(MAC),
        "events/maintenance/scheduled" => Some("[]"),
        _ => (path == format!("network/interfaces/macs/{MAC}/vpc-id")).then_some(VPC),
    };
    if instance.imds_silent && ["spot/", "events/", "autoscaling/"].iter().any(|start| path.starts_with(start)) {
        return Err(StatusCode::SERVICE_UNAVAILABLE);
    }
    let set = instance.metadata.get(path).map(String::as_str);
    set.or(fixed).map(str::to_owned).ok_or(StatusCode::NOT_FOUND)
}
