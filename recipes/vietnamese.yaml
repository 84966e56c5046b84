# Vietnamese lines as found on forms and in notes. docs/recipes.md explains every key.
count: 10000
generators:
  pen: {share: 0.9}
  emuru: {share: 0.05}
  constant: {share: 0.05}

text:
  language: vi
  locale: vi_VN
  alphabet: >-
    abcdefghijklmnopqrstuvwxyz ABCDEFGHIJKLMNOPQRSTUVWXYZ 0123456789
    àáảãạăằắẳẵặâầấẩẫậđèéẻẽẹêềếểễệìíỉĩịòóỏõọôồốổỗộơờớởỡợùúủũụưừứửữựỳýỷỹỵ
    ÀÁẢÃẠĂẰẮẲẴẶÂẦẤẨẪẬĐÈÉẺẼẸÊỀẾỂỄỆÌÍỈĨỊÒÓỎÕỌÔỒỐỔỖỘƠỜỚỞỠỢÙÚỦŨỤƯỪỨỬỮỰỲÝỶỸỴ
    .,:;!?-/()'"%+&#=*_@$<>[]°–—‘’“”…
  case: {upper: 0.04, lower: 0.02, title: 0.02}

  sources:
    - {kind: template, weight: 0.38, template: "{address}"}
    - {kind: template, weight: 0.03, template: "{person}"}
    - {kind: template, weight: 0.03, template: "{date}"}
    - {kind: template, weight: 0.02, template: "{amount}"}
    - {kind: template, weight: 0.03, template: "{code}"}
    - {kind: words, weight: 0.44, words: [6, 22]}
    - {kind: words, weight: 0.03, weighting: rarity}
    - {kind: words, weight: 0.02, weighting: rarity, words: [2, 7], capitals: true}
    - {kind: nltk, weight: 0.02, corpus: udhr2, files: [vie.txt]}

  fields:
    address:
      - "{house} {street}, {place.ward}, {place.district}, {province}"
      - "{house} {street}, {place.ward}, {place.district}, {province}"
      - "{house} {street}, {town.ward}, {town.district}, {city}"
      - "{house} {street}, {town.ward}, {town.district}, {city}"
      - "{house} {street}, {hamlet}, {town.ward}, {town.district}, {city}"
      - "{hamlet}, {place.ward}, {place.district}, {province}"
      - "{hamlet}, {place.ward}, {place.district}, {province}"
      - "{house} {street}, P. {town.ward_name}, Q. {town.district_name}, {city}"
      - "{place.ward_name} - {place.district_name} - {place.province_name}"
      - "{place.ward}, {place.district}, {province}"
    province: ["{place.province_name}", "{place.province_name}", "{place.province_name}", "{place.province}"]
    city: ["{town.province_name}", "{town.province_name}", "TP {town.province_name}", "TP. {town.province_name}", "{town.province}"]
    house: ["{lot}", "{lot}", "Số {lot}", "Số {lot},", "Số nhà {lot},", "Lô {capital}{number:1-30},", "số {lot}"]
    lot: ["{number:1-99}", "{number:1-999}", "{number:1-999}", "{number:1-499}/{number:1-60}", "{number:1-199}{capital}",
          "{number:1-299}/{number:1-99}/{number:1-30}", "{number:01-09}", "{number:1-99}-{number:1-99}"]
    street: ["{namesake}", "{namesake}", "{namesake}", "đường {namesake}", "Đường {namesake}", "phố {place_name}",
             "ngõ {number:1-300} {namesake}", "Quốc lộ {number:1-60}", "đường số {number:1-40}"]
    namesake: ["{honoured}", "{honoured}", "{honoured}", "{family} {middle} {Word}", "{family} {Word} {Word}", "{place_name}"]
    hamlet: ["Thôn {place_name}", "Thôn {number:1-15}", "Xóm {number:1-15}", "Xóm {Word}", "Ấp {place_name}", "ấp {place_name}",
             "Tổ {number:1-60}", "Khu phố {number:1-9}", "Khu {number:1-12}", "Bản {Word} {Word}", "KP {number:1-9}"]
    person: ["{name}", "{name}", "Họ và tên: {name}", "Ông {name}", "Bà {name}", "Người nhận: {name}"]
    name: ["{family} {middle} {given}", "{family} {middle} {given} {given}", "{family} {given} {given}"]
    family: ["{faker.last_name}", "{faker.last_name}", "{faker.last_name}", Nguyễn, Trần, Lê, Huỳnh, Võ, Phan, Đỗ, Ngô, Lý, Đinh, Hồ]
    middle: ["{faker.middle_name}", "{faker.middle_name}", Văn, Thị]
    given: ["{faker.first_name_female}", "{faker.first_name_male}", "{Word}"]
    date:
      - "{number:01-28}/{number:01-12}/{year}"
      - "{number:1-28}-{number:1-12}-{year}"
      - "Ngày {number:1-30} tháng {number:3-12} năm {year}"
      - "{town.province_name}, ngày {number:01-30} tháng {number:03-12} năm {year}"
      - "Ngày sinh: {number:01-28}.{number:01-12}.{year}"
      - "{number:6-22}h{number:00-59} ngày {number:1-28}/{number:1-12}"
    year: ["{number:1940-2035}"]
    amount:
      - "{number:1-999}.{number:000-999}.000 đồng"
      - "Số tiền: {number:1-99}.{number:000-999}.000đ"
      - "Tổng cộng: {number:1-999}.{number:000-999} VNĐ"
      - "{number:1-99},{number:0-9}% ({number:2-999} {word})"
      - "{unit} trăm {unit} mươi nghìn đồng chẵn"
      - "{number:1-99} + {number:1-99} {word} = {number:2-500} kg"
    unit: [hai, ba, bốn, năm, sáu, bảy, tám, chín]
    code:
      - "0{number:300000000-999999999}"
      - "SĐT: 0{number:300-999} {number:000-999} {number:000-999}"
      - "Số CCCD: 0{number:10000000000-99999999999}"
      - "{number:11-99}{capital}-{number:000-999}.{number:00-99}"
      - "Số: {number:1-999}/{year}/{capital}{capital}-{capital}{capital}{capital}"
      - "Mã {capital}{capital}{number:0000-9999} & #{number:1-99}{capital}"
      - "Wifi {capital}{small}{small}{small}{small}{small} {small}{small}{small}{number:1-99}"
    capital: [A, B, C, D, E, F, G, H, J, K, L, M, N, P, Q, R, S, T, U, V, W, X, Y, Z]
    small: [a, e, i, o, u, f, j, w, z, b, d, k, r, s, x]
    # Historical people and events that are common street names.
    honoured: [
      An Dương Vương, Âu Cơ, Ba Tháng Hai, Bà Huyện Thanh Quan, Bà Triệu, Bạch Đằng, Bến Nghé, Bùi Đình Túy,
      Bùi Thị Xuân, Bùi Viện, Cách Mạng Tháng Tám, Cao Bá Quát, Cao Thắng, Châu Văn Liêm, Chu Văn An, Cộng Hòa,
      Cống Quỳnh, Duy Tân, Dương Bá Trạc, Đào Duy Anh, Đào Duy Từ, Đào Tấn, Đặng Thai Mai, Đặng Văn Ngữ, Điện Biên Phủ,
      Đinh Bộ Lĩnh, Đinh Công Tráng, Đinh Tiên Hoàng, Đoàn Thị Điểm, Độc Lập, Đội Cấn, Đồng Khởi, Giải Phóng, Giảng Võ,
      Hà Huy Giáp, Hà Huy Tập, Hai Bà Trưng, Hải Thượng Lãn Ông, Hàm Nghi, Hàn Thuyên, Hòa Bình, Hoàng Diệu,
      Hoàng Hoa Thám, Hoàng Quốc Việt, Hoàng Văn Thụ, Hồ Tùng Mậu, Hồ Xuân Hương, Hồng Bàng, Hùng Vương,
      Huỳnh Tấn Phát, Huỳnh Thúc Kháng, Huỳnh Văn Bánh, Kha Vạn Cân, Khuất Duy Tiến, Kim Mã, Kinh Dương Vương,
      Lạc Long Quân, Lê Duẩn, Lê Đại Hành, Lê Đức Thọ, Lê Hồng Phong, Lê Lai, Lê Lợi, Lê Quang Định, Lê Quý Đôn,
      Lê Thánh Tông, Lê Trọng Tấn, Lê Văn Lương, Lê Văn Sỹ, Lũy Bán Bích, Lương Định Của, Lương Thế Vinh,
      Lý Chính Thắng, Lý Nam Đế, Lý Thái Tổ, Lý Thường Kiệt, Lý Tự Trọng, Mạc Đĩnh Chi, Mai Hắc Đế, Minh Khai,
      Nam Kỳ Khởi Nghĩa, Ngô Gia Tự, Ngô Quyền, Ngô Tất Tố, Ngô Thì Nhậm, Nguyễn An Ninh, Nguyễn Bỉnh Khiêm,
      Nguyễn Chí Thanh, Nguyễn Công Trứ, Nguyễn Cư Trinh, Nguyễn Du, Nguyễn Duy Trinh, Nguyễn Đình Chiểu,
      Nguyễn Đức Cảnh, Nguyễn Huệ, Nguyễn Hữu Cảnh, Nguyễn Hữu Thọ, Nguyễn Khuyến, Nguyễn Kiệm, Nguyễn Lương Bằng,
      Nguyễn Oanh, Nguyễn Tất Thành, Nguyễn Thái Học, Nguyễn Thị Định, Nguyễn Thị Minh Khai, Nguyễn Thiện Thuật,
      Nguyễn Thượng Hiền, Nguyễn Trãi, Nguyễn Tri Phương, Nguyễn Trung Trực, Nguyễn Trường Tộ, Nguyễn Văn Cừ,
      Nguyễn Văn Linh, Nguyễn Văn Trỗi, Nguyễn Xiển, Ông Ích Khiêm, Pasteur, Phạm Hồng Thái, Phạm Hùng,
      Phạm Ngọc Thạch, Phạm Ngũ Lão, Phạm Thế Hiển, Phạm Văn Đồng, Phan Bội Châu, Phan Chu Trinh, Phan Đăng Lưu,
      Phan Đình Giót, Phan Đình Phùng, Phan Huy Ích, Phan Văn Trị, Phùng Hưng, Quang Trung, Sư Vạn Hạnh, Tạ Quang Bửu,
      Tây Sơn, Thái Phiên, Thoại Ngọc Hầu, Thống Nhất, Tô Hiến Thành, Tô Hiệu, Tô Ngọc Vân, Tôn Đức Thắng,
      Tôn Thất Thuyết, Trần Bình Trọng, Trần Cao Vân, Trần Duy Hưng, Trần Đại Nghĩa, Trần Hưng Đạo, Trần Khánh Dư,
      Trần Nguyên Hãn, Trần Nhân Tông, Trần Nhật Duật, Trần Phú, Trần Quang Diệu, Trần Quang Khải, Trần Quốc Toản,
      Trưng Nữ Vương, Trương Định, Trường Chinh, Trường Sơn, Tuệ Tĩnh, Võ Nguyên Giáp, Võ Thị Sáu, Võ Văn Kiệt,
      Võ Văn Tần, Xô Viết Nghệ Tĩnh, Xuân Thủy, Yết Kiêu
      ]
