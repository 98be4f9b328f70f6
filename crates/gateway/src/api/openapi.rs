//! What every dialect does with its part of the OpenAPI document.

use http::Method;
use utoipa::openapi::path::Operation;
use utoipa::openapi::{Content, OpenApi, Ref, ResponseBuilder};

/// Each route's method, path and description.
pub fn routes(document: &mut OpenApi) -> impl Iterator<Item = (Method, &str, &mut Operation)> {
    document.paths.paths.iter_mut().flat_map(|(path, item)| {
        let methods = [
            (Method::GET, &mut item.get),
            (Method::POST, &mut item.post),
            (Method::PUT, &mut item.put),
            (Method::PATCH, &mut item.patch),
            (Method::DELETE, &mut item.delete),
        ];
        methods.into_iter().filter_map(|(method, it)| Some((method, path.as_str(), it.as_mut()?)))
    })
}

/// Says that any route can fail with a body of that schema.
pub fn describe_failures(document: &mut OpenApi, schema: &str) {
    let body = Content::new(Some(Ref::from_schema_name(schema)));
    let failure =
        ResponseBuilder::new().description("A failure").content("application/json", body).build();
    for (_, _, operation) in routes(document) {
        operation.responses.responses.insert("default".into(), failure.clone().into());
    }
}
