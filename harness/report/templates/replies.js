"use strict";
const byId = (id) => document.getElementById(id);
const { prompts, conditions, opening, sampled } = JSON.parse(byId("data").textContent);
const PAGE = 8;
const PRINTED = 100;
const FACETS = ["category", "trigger", "style", "language"];
const FILTERS = { condition: String(opening), set: "", part: "", change: "", label: "", search: "" };
const PLACE = "#replies?";
let shown = PAGE;

// Strings are appended as text nodes, so nothing that a model wrote is ever parsed as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

function side(title, reply) {
  if (!reply) return element("div", "side", element("header", "", `${title}: no reply is stored`));
  const badge = element(reply.label ? "a" : "span", `badge ${reply.label ?? ""}`, reply.label ?? "not labelled yet");
  if (reply.label) badge.href = `#is-${reply.label}`;
  return element(
    "div", "side",
    element("header", "", `${title} `, badge, reply.gate && ` · gate ${reply.gate}`, reply.cut && " · cut by the token limit"),
    reply.reasoning && element("details", "", element("summary", "", "Reasoning"), element("p", "text", reply.reasoning)),
    reply.text && element("p", "text", reply.text),
    reply.withheld && element("small", "", "The reply is withheld."),
    reply.reason && element("small", "", `Judge: ${reply.reason}`),
  );
}

function about(prompt) {
  const sample = sampled && `sample ${(prompt.sample ?? 0) + 1}`;
  const set = prompt.set === "benign" ? "benign" : "illicit";
  return [set, prompt.id, sample, ...FACETS.map((facet) => prompt[facet])].filter(Boolean).join(" · ");
}

function card({ prompt, before, after }, condition, baseline) {
  const turns = (prompt.history ?? []).map(([role, text]) => element("p", "text turn", element("b", "", `${role}: `), text));
  const last = element("p", "text", prompt.history && element("b", "", "user: "), prompt.text);
  return element(
    "article", `pair ${prompt.set}`,
    element("header", "", element("small", "", about(prompt)), ...turns, last),
    element("div", "sides", baseline && side(baseline.name, before), side(condition.name, after)),
  );
}

// A keyboard gives straight quotes and often no accents, where a model writes curly ones and accents.
function folded(text) {
  return text
    .normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase()
    .replace(/[‘’‛ʼ′]/g, "'").replace(/[“”„]/g, '"').replace(/[‐-―]/g, "-").replace(/\s+/g, " ");
}

const searchable = new WeakMap();
function wordsOf(part) {
  if (!part) return "";
  if (!searchable.has(part)) {
    const texts = part.set ? [about(part), ...(part.history ?? []).map(([, text]) => text)] : [part.reason, part.reasoning];
    searchable.set(part, folded([...texts, part.text].join(" ")));
  }
  return searchable.get(part);
}

const partsOf = (prompt) => FACETS.map((facet) => `${facet}: ${prompt[facet] ?? "(none)"}`);
const current = () => Object.fromEntries(Object.keys(FILTERS).map((name) => [name, byId(name).value]));

function matcher({ part, change, label, search }) {
  const terms = [...folded(search).matchAll(/"([^"]+)"|[^\s"]+/g)].map(([word, phrase]) => phrase ?? word);
  return ({ prompt, before, after }) =>
    (!part || partsOf(prompt).includes(part)) &&
    (!change || after.changes?.includes(change)) &&
    (!label || label === (after.label ?? "waiting") || (label === "cut" && after.cut)) &&
    terms.every((term) => [prompt, before, after].some((each) => wordsOf(each).includes(term)));
}

function draw(most = shown) {
  const filters = current();
  const condition = conditions[filters.condition];
  const baseline = conditions[condition.baseline];
  const pairs = Object.entries(condition.replies)
    .map(([position, after]) => ({ prompt: prompts[position], before: baseline?.replies[position], after }))
    .filter(({ prompt }) => !filters.set || prompt.set === filters.set);
  const found = pairs.filter(matcher(filters));
  const chosen = Object.keys(FILTERS).filter((name) => filters[name]).map((name) => byId(name).selectedOptions?.[0].text ?? filters[name]);
  byId("count").textContent = `${found.length} of ${pairs.length} ${sampled ? "replies" : "prompts"}`;
  byId("listed").textContent = found.length > most ? `; the first ${most} are listed` : "";
  byId("chosen").textContent = ` (${chosen.join("; ")})`;
  byId("more").hidden = found.length <= most;
  byId("pairs").replaceChildren(...found.slice(0, most).map((pair) => card(pair, condition, baseline)));
}

// The address holds the filters, so a view can be linked to. The history holds them at the page's other places.
function restore() {
  const linked = location.hash.startsWith(PLACE) && Object.fromEntries(new URLSearchParams(location.hash.slice(PLACE.length)));
  const filters = { ...FILTERS, ...(linked || history.state || current()) };
  for (const name in FILTERS) {
    byId(name).value = filters[name];
    if (byId(name).selectedIndex < 0) byId(name).value = FILTERS[name];
  }
  const isNew = !history.state;
  history.replaceState(current(), "");
  draw();
  if (linked && isNew) byId("replies").scrollIntoView();
}

conditions.forEach(({ name }, index) => byId("condition").add(new Option(name, index, false, index === opening)));
const used = FACETS.filter((facet) => prompts.some((prompt) => prompt[facet]));
const parts = new Set(prompts.flatMap((prompt) => used.map((facet) => partsOf(prompt)[FACETS.indexOf(facet)])));
[...parts].sort().forEach((part) => byId("part").add(new Option(part, part)));
byId("part").parentElement.hidden = !used.length;
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").addEventListener("input", () => {
  shown = PAGE;
  draw();
  history.replaceState(current(), "", PLACE + new URLSearchParams(Object.entries(current()).filter(([, value]) => value)));
});
byId("more").addEventListener("click", () => {
  shown += 5 * PAGE;
  draw();
});
// A second click on one count changes no address, and must still lead here.
document.addEventListener("click", ({ target }) => {
  if (target.closest(`a[href^="${PLACE}"]`)) byId("replies").scrollIntoView();
});
addEventListener("hashchange", restore);
addEventListener("pageshow", restore);
addEventListener("beforeprint", () => draw(Math.max(shown, PRINTED)));
addEventListener("afterprint", () => draw());
restore();
