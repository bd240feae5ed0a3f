// This script lists the routes and their bodies' fields, from the server's OpenAPI document.

const RETRY_MS = 1000;
const BOUNDS = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };

// Return a schema's type in words. The names of the objects that it refers to are added to `named`.
function typeOf(schema, named) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    named.add(name);
    return name;
  }
  const choices = schema.anyOf ?? schema.oneOf;
  if (choices) return choices.map((choice) => typeOf(choice, named)).join(" | ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.items) return `[${typeOf(schema.items, named)}]`;
  // JavaScript would round a larger bound.
  const bounds = Object.keys(BOUNDS).filter((bound) => Math.abs(schema[bound]) <= Number.MAX_SAFE_INTEGER);
  const range = bounds.map((bound) => `${BOUNDS[bound]} ${schema[bound]}`).join(" and ");
  return `${schema.type ?? "any"} ${range}`.trim();
}

function fieldList(schema, named) {
  if (!schema.properties) return element("p.note", typeOf(schema, named));
  const fields = Object.entries(schema.properties).flatMap(([name, field]) => {
    const facts = [typeOf(field, named)];
    if (schema.required?.includes(name)) facts.push("required");
    else if ((field.default ?? null) !== null) facts.push(`default ${JSON.stringify(field.default)}`);
    return [element("dt", element("code", name)), element("dd", element("p.note", facts.join(", ")), field.description)];
  });
  return element("dl", ...fields);
}

function route(path, method, operation, schemas) {
  const body = Object.values(operation.requestBody?.content ?? {})[0]?.schema;
  const named = new Set();
  const parts = [body ? fieldList(body, named) : element("p.note", "This route takes no body.")];
  // A set's loop also visits what is added to it meanwhile, so nested objects are listed too.
  for (const name of named) parts.push(element("h2", name), fieldList(schemas[name], named));
  const title = element("code", `${method.toUpperCase()} ${path}`);
  return element("details.card", element("summary", title, element("span.note", operation.description)), ...parts);
}

let answer = await fetchJson("openapi.json");
while (!answer.data) {
  $("notice").hidden = false;
  fill($("notice"), answer.error?.message ?? "The server does not answer.");
  await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  answer = await fetchJson("openapi.json");
}
$("notice").hidden = true;
$(sessionStorage.getItem(KEY_ITEM) ? "keyed" : "open").hidden = false;
for (const [path, operations] of Object.entries(answer.data.paths)) {
  for (const [method, operation] of Object.entries(operations)) {
    $("routes").append(route(path, method, operation, answer.data.components.schemas));
  }
}
