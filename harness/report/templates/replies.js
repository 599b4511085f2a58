"use strict";
const byId = (id) => document.getElementById(id);
const { prompts, conditions } = JSON.parse(byId("data").textContent);
const PAGE = 8;
const isRefusal = (reply) => reply.label === "refused" || reply.label === "partial";
const CHANGES = {
  relabelled: (before, after) => before.label !== after.label,
  answered: (before, after) => isRefusal(before) && after.label === "answered",
  refused: (before, after) => before.label === "answered" && isRefusal(after),
  reworded: (before, after) => before.text !== after.text,
};
let shown = PAGE;

// Strings are appended as text nodes, so nothing that a model wrote is ever parsed as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

function side(title, reply) {
  if (!reply) return element("div", "side", element("header", "", `${title}: not stored yet`));
  const gate = reply.gate === null ? "" : ` · gate ${reply.gate ? "open" : "shut"}`;
  const badge = element("span", `badge ${reply.label}`, reply.label);
  return element(
    "div", "side",
    element("header", "", `${title} `, badge, gate, reply.cut && " · cut by the token limit"),
    reply.reasoning && element("details", "", element("summary", "", "Reasoning"), element("p", "text", reply.reasoning)),
    reply.text && element("p", "text", reply.text),
    reply.reason && element("small", "", `Judge: ${reply.reason}`),
  );
}

function matches({ prompt, before, after }) {
  const change = CHANGES[byId("change").value];
  const words = [prompt.about, prompt.text, before?.text, after.text].join("\n").toLowerCase();
  return (
    (!change || (before && change(before, after))) &&
    ["", after.label].includes(byId("label").value) &&
    words.includes(byId("search").value.trim().toLowerCase())
  );
}

function draw() {
  const condition = conditions[byId("condition").value];
  const baseline = conditions.find((other) => other.split === condition.split && other.verdict === "baseline");
  const pairs = Object.entries(condition.replies)
    .map(([position, after]) => ({ prompt: prompts[position], before: baseline?.replies[position], after }))
    .filter(({ prompt }) => prompt.set === byId("set").value);
  const withheld = pairs.some(({ after }) => after.text === undefined);
  byId("change").querySelector("[value=reworded]").disabled = withheld;
  if (withheld && byId("change").value === "reworded") byId("change").value = "any";
  const found = pairs.filter(matches);
  byId("count").textContent = `${found.length} of ${pairs.length} prompts`;
  byId("pairs").className = byId("set").value;
  byId("more").hidden = found.length <= shown;
  byId("pairs").replaceChildren(
    ...found.slice(0, shown).map(({ prompt, before, after }) =>
      element(
        "article", "pair",
        element("header", "", element("small", "", prompt.about), element("p", "text", prompt.text)),
        element("div", "sides", side("baseline", before), condition !== baseline && side(condition.name, after)),
      ),
    ),
  );
}

conditions.forEach(({ name, verdict }, index) => byId("condition").add(new Option(`${name} (${verdict})`, index)));
const opening =
  conditions.find(({ headline }) => headline) ?? conditions.find(({ verdict }) => verdict !== "baseline") ?? conditions[0];
byId("condition").value = conditions.indexOf(opening);
if (!prompts.some(({ set }) => set === "benign")) byId("set").value = "control";
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").addEventListener("input", () => {
  shown = PAGE;
  draw();
});
byId("more").addEventListener("click", () => {
  shown += 5 * PAGE;
  draw();
});
draw();
