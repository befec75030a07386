// The settings panel: the key, the models that it may use, and the fields of a request.

import { call } from "./client.js";
import { element, patch } from "./elements.js";

const TYPING_PAUSE_MS = 400;
const RECONNECT_MS = 1500;

const form = document.getElementById("settings");
const toggle = document.getElementById("toggle");
const access = document.getElementById("access");
const notice = document.getElementById("of-server");
const fields = form.elements;

let chosenModel = ""; // it outlasts a list that lacks it, as that of a half-typed key does
let defaultFor = null; // the key whose first model that is, until one is chosen or used
let listing = null; // the latest call for the models: { key, done }
let timer;

export const key = () => fields.key.value.trim();
export const wantsPrefill = () => fields.prefill.checked && Boolean(fields.model.value);

export function isValid() {
  if (form.checkValidity()) return true;
  show(true);
  return form.reportValidity();
}

export function keepModel() {
  defaultFor = null;
}

// With only the system prompt for its messages.
export function request() {
  const number = (field) => (field.value === "" ? null : field.valueAsNumber);
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  return {
    model: fields.model.value,
    messages: system,
    temperature: number(fields.temperature),
    max_tokens: number(fields.limit),
    early_stop: {
      sentences: number(fields.sentences),
      deadline_ms: number(fields.deadline),
      regex: fields.regex.value || null,
      repetition: fields.repetition.checked,
    },
  };
}

// Resolves once the list of models is that of the key as it now stands, or cannot be had.
export function modelsKnown() {
  return listing?.key === key() && fields.model.value ? listing.done : refresh();
}

export function refresh() {
  clearTimeout(timer);
  const own = { key: key() };
  listing = own;
  own.done = call("v1/models", own.key)
    .then((response) => response.json())
    .then(({ data }) => listing === own && showModels(data))
    .catch((error) => listing === own && showFailure(error));
  return own.done;
}

export function values() {
  const named = [...fields].filter((field) => field.name);
  const value = (field) => (field.type === "checkbox" ? field.checked : field.value);
  return { ...Object.fromEntries(named.map((field) => [field.name, value(field)])), model: chosenModel };
}

export function restore({ model = "", ...others }) {
  chosenModel = model;
  for (const [name, value] of Object.entries(others)) {
    if (fields[name]) fields[name][typeof value === "boolean" ? "checked" : "value"] = value;
  }
}

function show(isOpen) {
  toggle.ariaExpanded = form.classList.toggle("open", isOpen);
}

function showAccess(text, isRefused) {
  access.textContent = text;
  access.className = isRefused ? "refused" : "";
  fields.key.ariaInvalid = isRefused;
}

function showModels(models) {
  const ids = models.filter(({ task }) => (task ?? "generate") === "generate").map(({ id }) => id);
  if (!chosenModel || (defaultFor ?? key()) !== key()) {
    chosenModel = ids[0] ?? "";
    defaultFor = key();
  }
  const isGone = chosenModel && !ids.includes(chosenModel);
  const names = isGone ? [chosenModel, ...ids] : ids;
  const option = (id) => element("option", { value: id, disabled: !ids.includes(id) }, id);
  patch(fields.model, element("select", {}, ...names.map(option)));
  fields.model.value = chosenModel;
  showAccess(key() ? "Key accepted" : "", false);
  if (!ids.length) notice.textContent = "No model that is served here can chat.";
  else notice.textContent = isGone ? `${chosenModel} is no longer served. Choose another model in the settings.` : "";
}

function showFailure(error) {
  if (error.status !== 401) {
    notice.textContent = `${error.message} This page keeps trying.`;
    timer = setTimeout(refresh, RECONNECT_MS);
    return;
  }
  showAccess(key() ? "Key not accepted" : "This server needs a key", true);
  notice.textContent = "Enter a valid API key in the settings.";
  show(true);
}

fields.model.addEventListener("change", () => {
  chosenModel = fields.model.value;
  keepModel();
  refresh();
});
fields.key.addEventListener("input", () => {
  showAccess("", false);
  clearTimeout(timer);
  timer = setTimeout(refresh, TYPING_PAUSE_MS);
});
fields.key.addEventListener("change", refresh);
toggle.addEventListener("click", () => show(!form.classList.contains("open")));
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("focus", refresh);
