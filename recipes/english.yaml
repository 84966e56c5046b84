# English lines as found in notes and on forms. docs/recipes.md explains every key.
count: 10000
generators:
  pen: {share: 0.9}
  emuru: {share: 0.05}
  constant: {share: 0.05}

# This language has few diacritics, so its styles are shorter, wider and more slanted than the pen's defaults.
pen:
  slant: [-0.35, 0.8]
  letter_width: [0.8, 1.9]
  stroke_width: [0.09, 0.25]
  ascender: [1.5, 2.7]
  letter_gap: [0, 0.35]
  word_gap: [1, 3]
  looseness: [0.1, 1.1]

text:
  language: en
  locale: en_GB
  alphabet: >-
    abcdefghijklmnopqrstuvwxyz ABCDEFGHIJKLMNOPQRSTUVWXYZ 0123456789
    .,:;!?-/()'"%+&#=*_@$<>[]°–—‘’“”…£€
  case: {upper: 0.05, lower: 0.03, title: 0.04}

  sources:
    - {kind: words, weight: 0.7, words: [4, 14]}
    - {kind: words, weight: 0.05, weighting: rarity, words: [2, 7]}
    - {kind: words, weight: 0.03, weighting: rarity, words: [2, 5], capitals: true}
    - {kind: template, weight: 0.09, template: "{address}"}
    - {kind: template, weight: 0.05, template: "{faker.name}"}
    - {kind: template, weight: 0.04, template: "{date}"}
    - {kind: template, weight: 0.04, template: "{amount}"}
    - {kind: template, weight: 0.04, template: "{code}"}

  fields:
    address: ["{number:1-250} {faker.street_name}, {faker.city}", "{faker.street_name}, {faker.city} {faker.postcode}"]
    date: ["{number:01-28}/{number:01-12}/{year}", "{number:1-28} {month} {year}", "{month} {number:1-28}, {year}"]
    month: [January, February, March, April, May, June, July, August, September, October, November, December]
    amount: ["£{number:1-999}.{number:00-99}", "Total: ${number:1-99},{number:000-999}", "{number:1-99}% of €{number:10-9999}"]
    year: ["{number:1940-2035}"]
    code: ["{faker.phone_number}", "{faker.license_plate}", "Ref. #{number:100-99999}"]
